"""`export-model optimize`."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from export_model.cli import options
from export_model.options import Options

if TYPE_CHECKING:
    from export_model.cli.terminal import Terminal


@options.command(example="model.onnx --fp16 --optimize-for cuda")
@click.argument("path", metavar="MODEL.onnx", type=options.UserPath())
@options.build_options
@options.with_terminal
def optimize(
    terminal: Terminal,
    path: Path,
    output: Path | None,
    shape: dict[str, int],
    inputs: tuple[Path, ...],
    **keywords: object,
) -> None:
    """Apply the same passes and checks to an ONNX file from any exporter."""
    from export_model.workflow.jobs import optimize_file

    report = optimize_file(path, Options.from_keywords(**keywords), output, shape, inputs)
    terminal.show_report(report)
