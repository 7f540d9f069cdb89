import ast
import re
from pathlib import Path

import export_model
from export_model.passes.order import SKIPPABLE

ROOT = Path(export_model.__file__).parent
LAYERS = [
    "",
    "graph",
    "analysis",
    "passes",
    "runtime",
    "exporters",
    "pipelines",
    "models",
    "workflow",
    "cli",
]


def imports():
    for path in ROOT.rglob("*.py"):
        if path not in (ROOT / "__init__.py", ROOT / "__main__.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.Import | ast.ImportFrom):
                    prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                    yield from (
                        (path.relative_to(ROOT), prefix + alias.name) for alias in node.names
                    )


def layer(package):
    return LAYERS.index(package) if package in LAYERS else 0


def test_imports_follow_the_layers():
    ours = [(path, name) for path, name in imports() if name.startswith("export_model.")]
    assert [
        (path, name) for path, name in ours if layer(name.split(".")[1]) > layer(path.parts[0])
    ] == []


def test_only_three_packages_import_torch():
    users = {
        path.parts[0]
        for path, name in imports()
        if name.split(".")[0] in ("torch", "diffusers", "transformers")
    }
    assert users == {"exporters", "pipelines", "models"}


def test_private_modules_are_used_in_one_place():
    assert {path.as_posix() for path, name in imports() if re.search(r"\._[a-z]", name)} == {
        "exporters/torch_internals.py"
    }


def test_every_pass_is_documented():
    page = (Path(__file__).parent.parent / "docs" / "architecture.md").read_text()
    assert [name for name in SKIPPABLE if f"`{name}`" not in page] == []
