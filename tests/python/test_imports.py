"""The package's modules import each other in one direction only, and TorchRec is optional."""

import ast
import graphlib

import pytest

from support import ROOT, run_python


def import_graph(package):
    """Maps each module to the package's modules that it imports.

    Imports inside functions and under TYPE_CHECKING count too.
    """
    files = {
        ".".join(file.relative_to(package.parent).with_suffix("").parts): file
        for pattern in ("*.py", "*.pyi")
        for file in package.rglob(pattern)
    }
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}

    def imports(file):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert node.level == 0, f"{file}: write this import as an absolute one"
                for alias in node.names:
                    submodule = f"{node.module}.{alias.name}"
                    yield submodule if submodule in files else node.module

    return {name: set(imports(file)) & files.keys() for name, file in files.items()}


def check_has_no_circle(graph):
    graphlib.TopologicalSorter(graph).prepare()


def test_the_modules_have_no_import_circle():
    graph = import_graph(ROOT / "python/sparsekv")
    assert {"sparsekv._variables", "sparsekv._files"} <= graph["sparsekv._store"]
    check_has_no_circle(graph)


@pytest.mark.parametrize(
    "hidden",
    ["def f():\n    from package import a", "if TYPE_CHECKING:\n    from package.a import A"],
)
def test_a_hidden_import_counts_toward_a_circle(tmp_path, hidden):
    (package := tmp_path / "package").mkdir()
    (package / "a.py").write_text("import package.b")
    (package / "b.py").write_text(hidden)
    with pytest.raises(graphlib.CycleError):
        check_has_no_circle(import_graph(package))


def test_the_torchrec_package_says_what_it_needs():
    code = "import sys; sys.modules['torchrec'] = None; import sparsekv.torchrec"
    assert "sparsekv.torchrec needs TorchRec" in run_python(code, status=1).stderr
