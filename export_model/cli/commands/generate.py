"""`export-model generate`: images, videos or text from an exported pipeline."""

from __future__ import annotations

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

import click

from export_model.cli import options
from export_model.cli.options import UserPath
from export_model.errors import missing_packages, require_packages
from export_model.folder.layout import GENAI_CONFIG
from export_model.kinds import TRANSFORMERS
from export_model.options import DEFAULT_MAX_TOKENS
from export_model.tasks import IMAGE_TEXT_TO_TEXT

if TYPE_CHECKING:
    from export_model.cli.terminal import Terminal

_PIPELINE_PACKAGES = ("torch", "transformers", "accelerate", "PIL", "soxr")
"""What generating with transformers imports, and the runtime-only install lacks."""


def _parse_size(ctx: click.Context, param: click.Parameter, text: str | None) -> dict[str, int]:
    if text is None:
        return {}
    match = re.fullmatch(r"([1-9]\d*)(?:\s*x\s*([1-9]\d*))?", text.strip().lower())
    if match is None:
        raise click.BadParameter(f"'{text}' is not a size such as 512 or 768x512.")
    return {"width": int(match[1]), "height": int(match[2] or match[1])}


def _parse_settings(
    ctx: click.Context, param: click.Parameter, entries: tuple[str, ...]
) -> dict[str, object] | None:
    settings = {}
    for entry in entries:
        name, equals, text = entry.partition("=")
        if not name or not equals:
            raise click.BadParameter(f"'{entry}' is not NAME=VALUE, as in noise_level=30.")
        try:
            settings[name] = json.loads(text)
        except ValueError:  # plain text needs no quotes
            settings[name] = text
    return settings or None


@options.command(example='onnx/sd --prompt "a red fox" -o fox.png')
@click.argument("folder", metavar="DIR", type=UserPath())
@options.output(
    "FILE",
    "A PNG file for images, or GIF or WebP for a video; several get -1, -2 and so on. "
    "Text is printed in any case.",
)
@click.option("--prompt", metavar="TEXT")
@click.option("--audio", type=UserPath(), metavar="FILE", help="Transcribe this audio.")
@click.option(
    "--language", metavar="NAME", help="The audio's language, as fr or French. [default: detected]"
)
@click.option("--translate", is_flag=True, default=None, help="Translate the audio into English.")
@click.option("--timestamps", is_flag=True, default=None, help="Give each segment's start and end.")
@click.option("--system", metavar="TEXT", help="A chat model's system prompt.")
@click.option("--raw", is_flag=True, default=None, help="Continue --prompt, with no chat template.")
@click.option(
    "--max-tokens", type=click.IntRange(1), help=f"Most new tokens. [default: {DEFAULT_MAX_TOKENS}]"
)
@click.option(
    "--temperature",
    type=click.FloatRange(0, 100),
    help="0 means greedy decoding. [default: the model's]",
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
    help="Each further image uses the next seed.",
)
@click.option(
    "--size", metavar="WxH", callback=_parse_size, help="In pixels. [default: the model's]"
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
    callback=_parse_settings,
    help="Any other argument of the pipeline, as JSON or text; repeatable.",
)
@click.option("--count", type=click.IntRange(1), default=1, show_default=True)
@click.option("--grid", is_flag=True, help="Put all the images in one file.")
@click.option(
    "--image",
    type=UserPath(),
    multiple=True,
    help="Start from this image, or caption it. Repeatable for a vision-language model.",
)
@click.option("--strength", type=click.FloatRange(0, 1), help="How much to change --image.")
@click.option("--mask", "mask_image", type=UserPath(), help="Inpaint --image where this is white.")
@click.option("--control-image", type=UserPath(), help="The ControlNet's conditioning image.")
@options.trust_remote_code
@options.provider
@options.with_terminal
def generate(
    terminal: Terminal,
    folder: Path,
    output: Path | None,
    seed: int,
    size: dict[str, int],
    count: int,
    grid: bool,
    provider: str | None,
    trust_remote_code: bool,
    image: tuple[Path, ...],
    **flags: object,
) -> None:
    """Generate images, videos or text with an export."""
    from export_model.folder.reports import read_report

    report = read_report(folder)
    given = {name: value for name, value in flags.items() if value is not None}
    takes_several = report.task == IMAGE_TEXT_TO_TEXT
    if len(image) > 1 and not takes_several:
        raise click.UsageError("Only a vision-language model takes more than one --image.")
    if image:
        given["image"] = image if takes_several else image[0]
    if report.kind == TRANSFORMERS:
        from export_model.cli.commands.generate_text import generate_text

        missing = missing_packages(*_PIPELINE_PACKAGES)
        uses_genai = bool(missing) and not takes_several and (folder / GENAI_CONFIG).is_file()
        if uses_genai:
            terminal.err.print(f"Using onnxruntime-genai, since {missing[0]} is not installed.")
        else:
            require_packages(*_PIPELINE_PACKAGES)
            given |= {"trust_remote_code": True} if trust_remote_code else {}

        image_flags = {"size": size, "count": count > 1, "grid": grid}
        given |= {name: value for name, value in image_flags.items() if value}
        result = generate_text(
            folder, report, output, provider, seed, given, terminal.stream, uses_genai
        )
        terminal.show(result)  # without --json, it has been printed already
        return
    if output is None:
        raise click.UsageError("Missing option '-o' / '--output'.")
    require_packages("torch")
    from export_model.cli.commands.generate_images import generate_images

    seeds = range(seed, seed + count)
    files = generate_images(folder, output, provider, seeds, grid, given | size, terminal.err.file)
    names = [str(file) for file in files]
    terminal.show({"files": names}, f"Wrote {', '.join(names)}")
