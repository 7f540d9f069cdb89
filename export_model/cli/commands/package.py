"""`export-model package`: from exports of one model to a hub repository."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from export_model.cli import options
from export_model.report import wording

if TYPE_CHECKING:
    from export_model.cli.terminal import Terminal


@options.command(example="onnx/minilm onnx/minilm-int8 -o minilm-onnx")
@click.argument("folders", metavar="DIR...", nargs=-1, required=True, type=options.UserPath())
@options.output("REPO", "The folder to write the repository to.", required=True)
@click.option("--license", metavar="ID", help="The model's licence, in place of the source's.")
@options.with_terminal
def package(
    terminal: Terminal, folders: tuple[Path, ...], output: Path, license: str | None
) -> None:
    """Lay out exports as a hub repository, for transformers.js and other clients."""
    from export_model.hub.repository import package_exports

    made = package_exports(folders, output, license)
    files = [(x.precision, ", ".join(x.files), wording.size(x.size)) for x in made.exports]
    clients = [
        (name, "see README.md" if reason is None else f"cannot run it: {reason}")
        for name, reason in made.clients.items()
    ]
    notes = list(made.notes)
    if not made.source.license:
        notes.append("The source model's licence is unknown. State it with --license.")
    terminal.show(
        made.to_dict() | {"folder": str(made.folder)},
        (f"{made.source.name} ({made.task})", files),
        ("Validation of these files", [(x.precision, x.packaged_verdict) for x in made.exports]),
        ("Clients", clients),
        ("Notes", zip(notes)),
        f"\nFiles: {made.folder} (upload them with 'hf upload')",
    )
