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
APART = ("README.md", "docs/clusters.md", "docs/tutorial.md")
FENCES = {"", "python", "sh", "sh setup", "cpp", "mermaid", "text"}


def script(page):
    """Returns the Python that a page's commands depend on, and the commands."""
    depends = str(page).endswith(("getting-started.md", "tutorial.md"))
    before = blocks(page, "python") if depends else []
    return "\n".join(before), "\n".join(blocks(page, "sh"))


def pages_with(language, patterns=("README.md", "docs/**/*.md")):
    """Lists the pages of today's manual, and each release's pages whose programs differ."""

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


def run_commands(page, folder):
    path = os.pathsep.join(
        [str(COMMAND.parent), str(Path(sys.executable).parent), os.environ["PATH"]]
    )
    stop_jobs = "trap 'for job in $(jobs -p); do kill $job || true; done; wait' EXIT"
    commands = "\n".join([stop_jobs, *blocks(page, "sh")])
    # The pages' ports may be in use here.
    return run(isolated([shutil.which("bash"), "-ec", commands]), cwd=folder, env={"PATH": path})


@pytest.mark.parametrize("page", [p for p in pages_with("sh") if not p.endswith("tutorial.md")])
def test_a_pages_commands_run(page, users_files):
    if before := script(page)[0]:
        run_python(before, cwd=users_files)
    run_commands(page, users_files)


@pytest.mark.parametrize("page", pages_with("sh", ["docs/tutorial.md"]))
def test_the_tutorial_learns_resumes_and_serves(page, tmp_path):
    for code in blocks(page, "python"):
        (tmp_path / re.match(r"# (\w+\.py)\n", code)[1]).write_text(code)
    output = run_commands(page, tmp_path).stdout
    epochs = re.findall(r"epoch (\d): accuracy (.*)", output)
    laptop, servers, cluster = epochs[:3], epochs[3:6], epochs[6:]
    assert laptop == servers
    assert [int(epoch) for epoch, _ in cluster] == [0, 1, 2, 3]
    # Had the resume lost the rows, the accuracy would fall after the second epoch.
    accuracies = [float(accuracy) for _, accuracy in cluster]
    assert accuracies == sorted(accuracies)
    assert min(accuracies[-1], float(laptop[-1][1])) > 0.85
    assert "likes 5 of them" in output


@pytest.mark.parametrize("page", PAGES)
def test_a_pages_links_and_dev_commands_exist(page):
    text = (ROOT / page).read_text()
    assert set(re.findall(r"^```(.*)", text, re.M)) <= FENCES
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", text):
        file = (ROOT / page).parent / target if target else ROOT / page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
    known = re.findall(r"^  (\w+)", run([ROOT / "dev", "help"]).stdout, re.M)
    assert set(re.findall(r"\./dev (\w+)", text)) <= set(known)


def test_the_architecture_page_names_real_folders_and_files():
    text = (ROOT / "docs/architecture.md").read_text()
    layers = re.search(r"kLayers = .*?;", (ROOT / "tests/layout_test.cc").read_text(), re.DOTALL)[0]
    assert re.findall(r"^\| `([\w/]+)/` \|", text, re.M) == re.findall(r'"(.*?)"', layers)
    for path in re.findall(r"(?:\w+/)+\w+\.(?:cc|h|proto|pyi?)\b", text):
        assert (ROOT / path).exists(), path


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
