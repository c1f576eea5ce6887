"""Installs the package as users do. `./dev package --check` runs these."""

import re
import sys
import tempfile

import pytest

import sparsekv as skv
from support import ROOT, Server, blocks, run

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(3000)]

# What every Linux that the wheel's tag admits has.
SYSTEM_LIBRARIES = r"lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|z)\.so.*"


@pytest.mark.parametrize(
    ("source", "version"),
    [
        ("*-cp311-cp311-*.whl", "3.11"),
        ("*-cp312-abi3-*.whl", "3.13"),
        ("*.tar.gz", "3.11"),
        ("git", "3.11"),
    ],
)
def test_an_installed_package_runs_the_readme_and_serves(source, version, tmp_path):
    [file] = [f"git+{ROOT.as_uri()}"] if source == "git" else (ROOT / "dist").glob(source)
    base = sys.executable if version == "3.11" else ROOT / f".peers/python-{version}/bin/python"
    python = tmp_path / "venv/bin/python"
    run([base, "-m", "venv", "--without-pip", tmp_path / "venv"])
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    # With these, the build in pip's own directory can reuse what ccache has from the wheel's.
    env = {"CCACHE_BASEDIR": tempfile.gettempdir(), "SKBUILD_BUILD_DIR": "build-package"}
    run([*install, file], env=env, timeout=2000)
    [package] = tmp_path.glob("venv/lib/*/site-packages/sparsekv")
    if source.endswith(".whl"):
        linked = run(["ldd", package / "_bin/sparsekv", *package.glob("*.so")]).stdout
        for name, path in re.findall(r"(\S+) => (\S+)", linked):
            assert path.startswith(str(tmp_path)) or re.fullmatch(SYSTEM_LIBRARIES, name), name
        notices = {path.name for path in package.parent.glob("sparsekv-*/licenses/*")}
        assert {"libcli11-dev", "nanobind", "robin-map"} <= notices
        assert any(name.startswith("librocksdb") for name in notices)

    server = Server(command=tmp_path / "venv/bin/sparsekv")
    try:
        with skv.connect(server.address) as kv:
            assert kv.variables() == []
    finally:
        server.kill()

    run([*install, "torch"], timeout=1000)
    [code] = blocks("README.md", "python")
    assert float(run([python, "-c", code], cwd=tmp_path).stdout.split()[-1]) < 0.3
