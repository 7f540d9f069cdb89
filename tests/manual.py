"""The pages of the manual, and their code blocks."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
GUIDES = [ROOT / "README.md", DOCS / "tutorial.md", *sorted(DOCS.glob("how-to/*.md"))]
BLOCK = re.compile(r"^(<!-- not run: [^\n]+ -->\n)?```(\w*)\n(.*?)^```", re.MULTILINE | re.DOTALL)


def read(page):
    return page.read_text("utf-8")


def page_id(page):
    return page.relative_to(ROOT).as_posix()
