"""`export-model validate`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from export_model.cli import options
from export_model.options import Options

if TYPE_CHECKING:
    from export_model.cli.terminal import Terminal


@options.command(example="onnx/my-unet --provider cuda")
@click.argument("folder", metavar="DIR", type=options.UserPath())
@options.providers
@options.thresholds
@options.with_terminal
def validate(terminal: Terminal, folder: Path, **keywords: object) -> None:
    """Validate an export again, on this machine's providers."""
    from export_model.workflow.revalidation import validate_folder

    terminal.show_report(validate_folder(folder, Options.from_keywords(**keywords)))
