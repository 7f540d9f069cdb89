import ast
import re
from pathlib import Path

import networkx

import export_model
from export_model.catalog import PROVIDERS, TARGETS
from export_model.workflow.recipe import skippable_passes

ROOT = Path(export_model.__file__).parent
ARCHITECTURE = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text()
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


def test_few_modules_are_loose_at_the_top():
    assert len(list(ROOT.glob("*.py"))) <= 8


def test_only_three_packages_import_torch():
    users = {
        path.parts[0]
        for path, name in imports()
        if name.split(".")[0] in ("torch", "diffusers", "transformers")
    }
    assert users == {"exporters", "inference", "models"}


def test_private_modules_are_used_in_one_place():
    assert {path.as_posix() for path, name in imports() if re.search(r"\._[a-z]", name)} == {
        "exporters/torch_internals.py"
    }


def test_targets_and_schemes_are_reached_only_through_the_catalog():
    def home(path):
        return path.parts[:2] if path.parts[0] in ("targets", "precision") else ()

    inner = [(a, b) for a, b in imports_among_ours() if home(b) and len(b.parts) > 2]
    shared = [(a, b) for a, b in inner if a.parts[0] == "precision" and b.parts[1] == "integers"]
    assert [(a, b) for a, b in inner if home(a) != home(b) and (a, b) not in shared] == []


def test_only_targets_and_the_catalog_spell_out_their_names():
    found = {
        (path.as_posix(), node.value)
        for path, tree in TREES.items()
        if path.parts[0] not in ("targets", "catalog.py")
        for node in ast.walk(tree)
        if isinstance(node, ast.Constant) and node.value in (*TARGETS, *PROVIDERS)
    }
    torchs_device = ("models/widening.py", "pipelines/hollow.py", "pipelines/onnx_backend.py")
    assert found == {(name, "cpu") for name in torchs_device}


def test_every_pass_is_documented():
    assert [name for name in skippable_passes() if f"`{name}`" not in ARCHITECTURE] == []
