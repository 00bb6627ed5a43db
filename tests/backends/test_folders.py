"""A framework is its backend, importer, exporter and target: nothing else lists or imports it."""

import ast

import pytest

from crosstrain.bundle import BACKENDS, PACKAGE, lock_file

MODULES = {str(f.relative_to(PACKAGE)): ast.parse(f.read_bytes()) for f in PACKAGE.rglob("*.py")}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield node.module.partition(".")[0]


@pytest.mark.parametrize("backend", BACKENDS)
def test_only_its_folder_imports_a_framework_and_its_info_does_not(backend):
    importers = {name for name, tree in MODULES.items() if backend in imported(tree)}
    folder = {"tensorflow": "keras", "jax": "flax"}.get(backend, backend)
    places = (
        f"backends/{backend}/",
        f"importers/{folder}/",
        f"exporters/{backend}.py",
        f"diff/frameworks/{folder}",
        f"port/targets/snippets/for_{folder}.py",
        # It shows a run's graph to `diff`, as a model of one framework.
        *(["port/source/run_module.py"] if backend == "torch" else []),
    )
    own = {name for name in importers if name.startswith(places)}
    assert importers == own
    assert {f"backends/{backend}/{name}.py" for name in ("ops", "backend")} | {places[2]} <= own
    assert f"backends/{backend}/info.py" not in own
    assert lock_file(backend).exists()


def test_no_module_holds_a_list_of_frameworks():
    for name, tree in MODULES.items():
        # That one lists the libraries whose loaders it reads, which a new backend does not change.
        for node in () if str(name).endswith("datasets/splits.py") else ast.walk(tree):
            if isinstance(node, ast.Tuple | ast.List | ast.Set):
                named = {each.value for each in node.elts if isinstance(each, ast.Constant)}
                assert len(named.intersection(BACKENDS)) < 2, f"{name}:{node.lineno}"
