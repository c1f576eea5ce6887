"""Installs the package as users do. `./dev package --check` runs these."""

import sys
import tempfile

import pytest

import sparsekv as skv
from support import ROOT, Server, python_blocks, run

pytestmark = [pytest.mark.packaging, pytest.mark.timeout(3000)]


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_package_runs_the_readme_and_serves(source, tmp_path):
    [wheel] = (ROOT / "dist").glob("*.whl")
    python = tmp_path / "venv/bin/python"
    run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"])
    install = [sys.executable, "-m", "pip", "--python", python, "install", "--no-compile"]
    # With these, the build in pip's own clone can reuse what ccache has from the wheel's.
    env = {"CCACHE_BASEDIR": tempfile.gettempdir(), "SKBUILD_BUILD_DIR": "build-package"}
    run([*install, wheel if source == "wheel" else f"git+{ROOT.as_uri()}"], env=env, timeout=2000)
    found = run([python, "-c", "import sparsekv; print(sparsekv.__file__)"], cwd=tmp_path).stdout
    assert found.startswith(str(tmp_path))

    server = Server(command=tmp_path / "venv/bin/sparsekv")
    try:
        with skv.connect(server.address) as kv:
            assert kv.variables() == []
    finally:
        server.kill()

    run([*install, "torch"], timeout=1000)
    [code] = python_blocks("README.md")
    assert float(run([python, "-c", code], cwd=tmp_path).stdout.split()[-1]) < 0.3
