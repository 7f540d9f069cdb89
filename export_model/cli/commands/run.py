"""`export-model run`: from a file of inputs to a file of outputs."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

import click

from export_model.cli import options
from export_model.cli.options import UserPath
from export_model.cli.output_file import replacing
from export_model.errors import InputError
from export_model.report import wording

if TYPE_CHECKING:
    from export_model.cli.terminal import Terminal


@options.command(example="onnx/my-unet --inputs in.npz -o out.npz")
@click.argument("folder", metavar="DIR", type=UserPath())
@click.option(
    "--inputs", type=UserPath(), required=True, metavar="IN.npz", help="One array for each input."
)
@options.output("OUT.npz", "Where to write one array for each output.", required=True)
@options.provider
@options.with_terminal
def run(terminal: Terminal, folder: Path, inputs: Path, output: Path, provider: str | None) -> None:
    """Run an export on arrays from a file."""
    from export_model.runtime.model import Model
    from export_model.shapes.arrays import write_npz
    from export_model.shapes.containers import flatten
    from export_model.shapes.input_checks import conform, read_sample

    if output.resolve() == inputs.resolve() or output.is_dir():
        raise InputError(
            f"The output {output} is a folder, or the input file.", "Choose another file with -o."
        )
    model = Model(folder, provider)
    arrays = read_sample(inputs, model.inputs)
    conform(arrays, model.inputs, inputs.name)  # for errors that name the file
    outputs = model(arrays)  # unconverted, since the model may refuse a conversion
    results = flatten(outputs, {port.name: port.dtype for port in model.outputs}, items_apart=0)
    with replacing(output) as partial:
        write_npz(partial, results)
    shapes = {name: list(array.shape) for name, array in results.items()}
    terminal.show(
        {"provider": model.provider, "file": str(output), "outputs": shapes},
        f"Ran on {model.provider}, and wrote {wording.shapes(shapes)} to {output}",
    )
