import ast
import re
from collections import Counter
from pathlib import Path

import networkx
import pytest

import export_model
from export_model.catalog import PROVIDERS, TARGETS

ROOT = Path(export_model.__file__).parent
TESTS = Path(__file__).parent
ARCHITECTURE = (TESTS.parent / "docs" / "architecture.md").read_text()
LAYERS = [
    package or "top"
    for package in re.findall(r"^\| (?:`(\w+)/`|top-level modules) \|", ARCHITECTURE, re.MULTILINE)
]
TREES = {
    path.relative_to(ROOT): ast.parse(path.read_text())
    for path in ROOT.rglob("*.py")
    if path not in (ROOT / "__init__.py", ROOT / "__main__.py")
}


def imports():
    """Late imports and those for type checking count too."""
    for path, tree in TREES.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path, prefix + alias.name) for alias in node.names)


def imports_among_ours():
    for path, name in imports():
        if name.startswith("export_model."):
            named = Path(*name.split(".")[1:])
            places = (
                file
                for module in (named, *named.parents[:-1])
                for file in (module.with_suffix(".py"), module / "__init__.py")
            )
            yield path, next(file for file in places if file in TREES)


def layer(path):
    return LAYERS.index(path.parts[0] if len(path.parts) > 1 else "top")


def test_imports_follow_the_layers_in_the_docs():
    assert [(a, b) for a, b in imports_among_ours() if layer(b) > layer(a)] == []


def test_there_is_no_import_circle():
    assert next(networkx.simple_cycles(networkx.DiGraph(imports_among_ours())), None) is None


def test_no_folder_holds_more_than_15_modules():
    counts = Counter(path.parent for path in TREES if path.name != "__init__.py")
    assert [folder for folder, count in counts.items() if count > 15] == []


def test_no_class_name_is_defined_twice():
    nodes = (node for tree in TREES.values() for node in tree.body)
    names = Counter(node.name for node in nodes if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1 and name[0] != "_"] == []


def test_only_three_packages_import_torch():
    users = {
        path.parts[0]
        for path, name in imports()
        if name.split(".")[0] in ("torch", "diffusers", "transformers")
    }
    assert users == {"exporters", "inference", "models"}


def test_private_modules_are_used_only_where_the_docs_say():
    users = {path for path, name in imports() if re.search(r"\._[a-z]", name)}
    outside = {path for path in users if not path.is_relative_to("exporters/torch_internals")}
    assert outside == {Path("inference/pytree.py")}


@pytest.mark.parametrize(
    "parent", ["targets", "providers", "precision", "precision/quantization/backends"]
)
def test_what_the_catalog_lists_is_reached_only_through_it(parent):
    def subpackage(path):
        inner = path.relative_to(parent).parts if path.is_relative_to(parent) else ()
        return inner[0] if len(inner) > 1 else None

    crossing = [
        (a, b) for a, b in imports_among_ours() if subpackage(b) not in (None, subpackage(a))
    ]
    # A target may use its own provider.
    assert [(a, b) for a, b in crossing if a.parts[:2] != ("targets", b.parts[1])] == []


def test_only_targets_providers_and_the_catalog_spell_out_their_names():
    found = {
        (path.as_posix(), node.value)
        for path, tree in TREES.items()
        if path.parts[0] not in ("targets", "providers", "catalog.py")
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in (*TARGETS, *PROVIDERS)
    }
    torchs_device = (
        "models/custom/user_module.py",
        "models/checkpoints/weight_files.py",
        "exporters/torch_internals/__init__.py",
        "inference/proxy.py",
        "inference/transformers/kv_cache.py",
        "inference/diffusers/loading.py",
    )
    assert found <= {(name, "cpu") for name in torchs_device}


def test_the_docs_name_only_files_and_types_that_exist():
    files = re.findall(r"`(\w+/[\w/]+\.py)`", ARCHITECTURE)
    assert [
        name for name in files if not (ROOT / name).exists() and not (ROOT.parent / name).exists()
    ] == []
    types = re.findall(r"^\| `(\w+)` \|.*`(\S+)` \|$", ARCHITECTURE, re.MULTILINE)
    assert len(types) > 10
    assert [
        name for name, file in types if f"\nclass {name}" not in (ROOT / file).read_text()
    ] == []


def test_no_test_imports_another():
    importing = re.compile(r"^\s*(from|import) test_", re.MULTILINE)
    assert [path for path in TESTS.rglob("*.py") if importing.search(path.read_text())] == []
