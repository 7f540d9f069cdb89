"""The manual's links resolve, and it names the flags and functions that exist."""

import inspect
import re

import click
import pytest
from manual import BLOCK, DOCS, GUIDES, ROOT, page_id, read

import export_model
from export_model.cli.main import COMMANDS, main
from export_model.kinds import KINDS
from export_model.tasks import TASKS
from export_model.workflow.recipe import skippable_passes

REFERENCE = sorted(DOCS.glob("reference/*.md"))
PAGES = sorted([*ROOT.glob("*.md"), *DOCS.rglob("*.md")])
FLAG = re.compile(r"(?<![\w-])--[a-z][a-z0-9-]*")


def anchors(page):
    """Return the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.+)", BLOCK.sub("", read(page)), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Yield the file and anchor of each relative link and image."""
    for link in re.findall(r'(?:\]\(|src=")([^)"\s]+)', BLOCK.sub("", read(page))):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=page_id)
def test_links_resolve(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target), target


def test_the_readme_links_to_every_page():
    assert set(DOCS.rglob("*.md")) <= {target for target, _ in links(ROOT / "README.md")}


def flags_of_all_commands():
    return {
        flag
        for command in (main, *COMMANDS.values())
        for parameter in command.get_params(click.Context(command, **command.context_settings))
        if isinstance(parameter, click.Option)
        for flag in (*parameter.opts, *parameter.secondary_opts)
    }


@pytest.mark.parametrize(
    "page", [*GUIDES, *REFERENCE, DOCS / "benchmarks.md", ROOT / "CHANGELOG.md"], ids=page_id
)
def test_every_flag_in_the_manual_exists(page):
    known = flags_of_all_commands()
    if page.name == "benchmarks.md":
        known.update(*(FLAG.findall(read(script)) for script in ROOT.glob("benchmarks/*.py")))
    assert set(FLAG.findall(re.sub(r"pip install [^`\n]*", "", read(page)))) <= known


def test_the_reference_has_every_flag_and_keyword():
    functions = filter(inspect.isfunction, map(vars(export_model).get, export_model.__all__))
    keywords = {
        parameter.name
        for function in functions
        for parameter in inspect.signature(function).parameters.values()
        if parameter.kind != parameter.VAR_KEYWORD
    }
    code = " ".join(re.findall(r"`([^`]+)`", read(DOCS / "reference" / "commands.md")))
    names = {*flags_of_all_commands(), *COMMANDS, *export_model.__all__, *keywords}
    assert names - set(re.findall(r"[\w-]+", code)) == set()


def test_the_reference_has_every_kind_task_and_pass():
    text = "".join(map(read, REFERENCE))
    names = (*KINDS, *TASKS, *skippable_passes())
    assert [name for name in names if f"`{name}`" not in text] == []
