"""The commands that work on an existing export or ONNX file."""

from __future__ import annotations

import functools
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from export_model.cli import options
from export_model.cli.options import SETTINGS, UserPath
from export_model.errors import needing_all_packages
from export_model.kinds import TRANSFORMERS
from export_model.options import Options

if TYPE_CHECKING:
    from export_model.cli.terminal import Terminal


def _command(example: str) -> Callable[[Callable[..., None]], click.Command]:
    def define(function: Callable[..., None]) -> click.Command:
        epilog = f"Example: export-model {function.__name__} {example}"
        return click.command(context_settings=SETTINGS, epilog=epilog)(function)

    return define


@_command(example="onnx/my-unet --provider cuda")
@click.argument("folder", metavar="DIR", type=UserPath())
@options.providers
@options.floors
@options.reporting
def validate(
    terminal: Terminal,
    folder: Path,
    providers: tuple[str, ...],
    min_psnr: float | None,
    min_snr: float | None,
    **limits: float | None,
) -> None:
    """Check an export again, on this machine's providers."""
    from export_model.workflow.revalidation import validate_folder

    report = validate_folder(folder, providers, min_psnr, min_snr, **limits)
    terminal.show_report(report)


@_command(example="model.onnx --shape batch=2")
@click.argument("path", type=UserPath())
@options.shape("Count at this size of a dynamic axis; repeatable.")
@click.option(
    "--depth",
    type=click.IntRange(1),
    default=2,
    show_default=True,
    help="Levels of modules to tell apart.",
)
@options.reporting
def inspect(terminal: Terminal, path: Path, shape: dict[str, int], depth: int) -> None:
    """Show inputs, outputs, ops, size, FLOPs and fp32 regions."""
    from export_model.cli.commands.inspection import inspect_model
    from export_model.cli.summary import show_inspection

    terminal.show(inspect_model(path, shape), functools.partial(show_inspection, depth=depth))


@_command(example="onnx/my-unet --shape batch=4")
@click.argument("path", type=UserPath())
@options.shape("Run at this size of a dynamic axis; repeatable.")
@click.option("--inputs", type=UserPath(), metavar="FILE.npz", help="Run on these inputs.")
@click.option(
    "--runs", type=click.IntRange(1), help="Timed runs. [default: at least 5, for about 3 s]"
)
@options.provider
@options.reporting
def bench(
    terminal: Terminal,
    path: Path,
    shape: dict[str, int],
    inputs: Path | None,
    runs: int | None,
    provider: str | None,
) -> None:
    """Measure latency, memory, achieved GFLOP/s and the slowest ops."""
    from export_model.cli.commands.inspection import bench_model
    from export_model.cli.summary import show_bench

    terminal.show(bench_model(path, shape, inputs, provider, runs), show_bench)


@_command(example="onnx/my-unet --inputs in.npz -o out.npz")
@click.argument("folder", metavar="DIR", type=UserPath())
@click.option(
    "--inputs", type=UserPath(), required=True, metavar="IN.npz", help="One array for each input."
)
@click.option(
    "-o",
    "--output",
    type=UserPath(),
    required=True,
    metavar="OUT.npz",
    help="Gets one array for each output.",
)
@options.provider
@options.reporting
def run(terminal: Terminal, folder: Path, inputs: Path, output: Path, provider: str | None) -> None:
    """Run an export on arrays from a file."""
    from export_model.cli.commands.run import run_file
    from export_model.cli.summary import show_run

    terminal.show(run_file(folder, inputs, output, provider), show_run)


@_command(example="model.onnx --fp16 --optimize-for cuda")
@click.argument("path", metavar="MODEL.onnx", type=UserPath())
@options.building
@options.reporting
def optimize(
    terminal: Terminal,
    path: Path,
    output: Path | None,
    shape: dict[str, int],
    inputs: tuple[Path, ...],
    **given: Any,
) -> None:
    """Apply the same passes and checks to an ONNX file from any exporter."""
    from export_model.workflow.jobs import optimize_file

    report = optimize_file(path, Options.from_keywords(**given), output, shape, inputs)
    terminal.show_report(report)


@_command(example='onnx/sd --prompt "a red fox" -o fox.png')
@click.argument("folder", metavar="DIR", type=UserPath())
@click.option(
    "-o",
    "--output",
    type=UserPath(),
    metavar="FILE",
    help="A PNG file for images, or GIF or WebP for a video; several get -1, -2 and so on. "
    "Text is printed in any case.",
)
@click.option("--prompt", metavar="TEXT")
@click.option("--audio", type=UserPath(), metavar="FILE", help="Transcribe this sound.")
@click.option("--system", metavar="TEXT", help="A chat model's instructions.")
@click.option("--raw", is_flag=True, default=None, help="Continue --prompt, with no chat template.")
@click.option("--max-tokens", type=click.IntRange(1), help="The most to write. [default: 256]")
@click.option(
    "--temperature",
    type=click.FloatRange(0, 100),
    help="0 always takes the likeliest token. [default: the model's]",
)
@click.option("--beams", type=click.IntRange(1, 64), help="[default: the model's]")
@click.option("--negative-prompt", metavar="TEXT")
@click.option(
    "--steps",
    "num_inference_steps",
    type=click.IntRange(1),
    help="[default: the pipeline's; 100 for DDPM]",
)
@click.option("--guidance", "guidance_scale", type=float, help="[default: the pipeline's]")
@click.option(
    "--seed",
    type=click.IntRange(0, 2**62),
    default=0,
    show_default=True,
    help="Each further image takes the next.",
)
@click.option(
    "--size", metavar="WxH", callback=options.picture_size, help="In pixels. [default: the model's]"
)
@click.option("--frames", "num_frames", type=click.IntRange(1, 4096), help="[default: the model's]")
@click.option(
    "--label", "class_labels", metavar="CLASS", help="By number or name, for DiT. [default: 0]"
)
@click.option("--scheduler", metavar="NAME", help="Such as ddim, euler or dpm-solver.")
@click.option(
    "--set",
    "settings",
    multiple=True,
    metavar="NAME=VALUE",
    callback=options.settings,
    help="Any other argument of the pipeline, as JSON or text; repeatable.",
)
@click.option("--count", type=click.IntRange(1), default=1, show_default=True)
@click.option("--grid", is_flag=True, help="Put all the images in one file.")
@click.option("--image", type=UserPath(), help="Start from this image, or put it into words.")
@click.option("--strength", type=click.FloatRange(0, 1), help="How far to move from --image.")
@click.option("--mask", "mask_image", type=UserPath(), help="Repaint --image where this is white.")
@click.option("--control-image", type=UserPath(), help="What the ControlNet follows.")
@options.provider
@options.reporting
def generate(
    terminal: Terminal,
    folder: Path,
    output: Path | None,
    seed: int,
    size: dict[str, int],
    count: int,
    grid: bool,
    provider: str | None,
    **given: Any,
) -> None:
    """Draw images or videos, or write text, with an export."""
    from export_model.cli.summary import show_files
    from export_model.folder.reports import read_report

    given = {name: value for name, value in given.items() if value is not None}
    if (report := read_report(folder)).kind == TRANSFORMERS:
        with needing_all_packages():
            from export_model.cli.commands.generate_text import write_text

        for_pictures = {"size": size, "count": count > 1, "grid": grid}
        given |= {name: value for name, value in for_pictures.items() if value}
        text = write_text(folder, report, output, provider, seed, given, terminal.stream)
        terminal.show({"text": text}, lambda *_: None)  # it has been printed already
        return
    if output is None:
        raise click.UsageError("Missing option '-o' / '--output'.")
    with needing_all_packages():
        from export_model.cli.commands.generate_images import generate as draw

    seeds = range(seed, seed + count)
    files = draw(folder, output, provider, seeds, grid, given | size, terminal.err.file)
    terminal.show({"files": [str(file) for file in files]}, show_files)


COMMANDS = {str(each.name): each for each in (optimize, validate, inspect, bench, run, generate)}
