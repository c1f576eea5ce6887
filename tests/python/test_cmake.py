"""The C++ library as it is installed, and a build that lacks libraries."""

import shutil

import pytest

from support import ROOT, run

pytestmark = pytest.mark.unsanitized


def test_the_example_builds_outside_the_tree_against_the_installed_package(tmp_path, servers):
    run(["cmake", "--install", ROOT / "build", "--prefix", tmp_path / "staged"])
    # It must not matter where the package was first put.
    prefix = (tmp_path / "staged").rename(tmp_path / "installed")
    assert [path.name for path in (prefix / "include").iterdir()] == ["sparsekv"]
    for file in prefix.rglob("*.cmake"):
        assert str(ROOT / "build") not in file.read_text()
    run([prefix / "bin/sparsekv", "--version"])

    source, build = shutil.copytree(ROOT / "examples/cpp", tmp_path / "source"), tmp_path / "build"
    run(["cmake", "-S", source, "-B", build, "-G", "Ninja", f"-DCMAKE_PREFIX_PATH={prefix}"])
    run(["cmake", "--build", build])
    for arguments in [], [servers.addresses]:
        assert run([build / "fit", *arguments]).stdout.split() == ["3", "14", "159"]


def test_missing_libraries_are_all_named_with_their_packages(tmp_path):
    hidden = [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("RocksDB", "CLI11")]
    error = run(["cmake", "-S", ROOT, "-B", tmp_path, "-G", "Ninja", *hidden], status=1).stderr
    assert "apt install librocksdb-dev" in error and "apt install libcli11-dev" in error
    assert "environment.yml" in error and "libfmt-dev" not in error
