"""The code, commands and links in the README and the manual, and the programs of earlier ones."""

import gzip
import os
import re
import shutil
import sys
from pathlib import Path

import pytest

from support import COMMAND, ROOT, blocks, editions, isolated, python_command, run, run_python

PAGES = ["README.md", *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md"))]
# Tests of their own run these pages' Python.
APART = ("README.md", "docs/clusters.md")


def script(page):
    """A page's commands. Those of getting-started.md use what its Python has stored."""
    before = blocks(page, "python") if str(page).endswith("getting-started.md") else []
    return "\n".join(before), "\n".join(blocks(page, "sh"))


def pages_with(language, patterns=("README.md", "docs/**/*.md")):
    """Of today's manual and of each release's. A program that has not changed runs once."""

    def program(page):
        return blocks(page, language) and (
            script(page) if language == "sh" else tuple(blocks(page, language))
        )

    return [page for pattern in patterns for page in editions(pattern, program)]


@pytest.fixture
def users_files(tmp_path):
    lines = [(i % 7, i % 11, i % 2) for i in range(500)]
    (tmp_path / "clicks.csv").write_text(
        "user,item,label\n" + "".join(f"{u},{i},{c}\n" for u, i, c in lines)
    )
    (tmp_path / "ratings.csv").write_text(
        "userId,rating,timestamp\n" + "".join(f"{u},{3 + c},{i}\n" for u, i, c in lines)
    )
    (tmp_path / "glove.6B.50d.txt.gz").write_bytes(gzip.compress(b"cat 0.5 1.5\ndog 2.5 3.5\n"))
    shutil.copytree(ROOT / "tests/fixtures/paddle/adagrad", tmp_path / "model")
    return tmp_path


@pytest.mark.parametrize("page", [p for p in pages_with("python") if not p.endswith(APART)])
def test_a_pages_python_runs(page, tmp_path):
    assert run_python("\n".join(blocks(page, "python")), cwd=tmp_path).stderr == ""


@pytest.mark.parametrize("page", pages_with("sh"))
def test_a_pages_commands_run(page, users_files):
    before, commands = script(page)
    if before:
        run_python(before, cwd=users_files)
    path = os.pathsep.join(
        [str(COMMAND.parent), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    commands = f"trap 'jobs -p | xargs -r kill; wait' EXIT\n{commands}"
    # The pages' ports may be in use here.
    run(isolated([shutil.which("bash"), "-ec", commands]), cwd=users_files, env={"PATH": path})


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_and_dev_commands_exist(page):
    text = (ROOT / page).read_text()
    assert set(re.findall(r"^```(.*)", text, re.M)) <= {"", "python", "sh", "sh setup", "cpp"}
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    known = re.findall(r"^  (\w+)", run([ROOT / "dev", "help"]).stdout, re.M)
    assert set(re.findall(r"\./dev (\w+)", text)) <= set(known)


def check_compiles(code):
    flags = [*os.environ.get("CXXFLAGS", "").split(), "-std=c++20", f"-I{ROOT}/include"]
    run(["g++", *flags, "-fsyntax-only", "-xc++", "-"], input=code)


@pytest.mark.parametrize("page", pages_with("cpp"))
def test_a_pages_cpp_compiles(page):
    check_compiles("".join(blocks(page, "cpp")))


def test_the_cpp_examples_of_releases_compile():
    # test_cmake.py builds and runs today's.
    for path in editions("examples/cpp/*.cc"):
        if not path.startswith("examples/"):
            check_compiles((ROOT / path).read_text())


@pytest.mark.parametrize("page", pages_with("python", ["README.md"]))
def test_the_readmes_example_learns(page, tmp_path):
    [code] = blocks(page, "python")
    assert float(run_python(code, cwd=tmp_path).stdout.split()[-1]) < 0.3


@pytest.mark.parametrize("page", pages_with("python", ["docs/clusters.md"]))
def test_the_clusters_pages_code_runs_under_launch(page, tmp_path):
    launch = [COMMAND, "launch", "--servers=2", "--trainers=2", "--"]
    outputs = [
        sorted(run([*launch, *python_command(code)], cwd=tmp_path).stdout.splitlines())
        for code in blocks(page, "python")
    ]
    assert outputs == [[f"[trainer {r}] [-0.5 -1. ]" for r in range(2)], ["[trainer 0] 3 files"]]
