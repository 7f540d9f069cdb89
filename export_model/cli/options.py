"""Options that several commands share."""

from __future__ import annotations

import contextlib
import functools
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from export_model.catalog import DEFAULT_TARGET, PROCESSORS, PROVIDERS, SCHEMES, TARGETS

Decorator = Callable[[Any], Any]
SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class UserPath(click.Path):
    """A path in which ~ is expanded. Whether it exists is checked where the remedy is known."""

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        if not str(value):
            self.fail("the path is empty.", param, ctx)
        return Path(value).expanduser()


def _sizes(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for entry in (part for each in given for part in each.split(",")):
        name, _, size = (text.strip() for text in entry.partition("="))
        if not name or not size.isdecimal() or int(size) < 1:
            raise click.BadParameter(
                f"'{entry}' is not NAME=SIZE with a size of at least 1, as in batch=2."
            )
        name = (
            name.lower()
            if name.lower() in ("batch", "height", "width", "frames", "sequence")
            else name
        )
        if sizes.setdefault(name, int(size)) != int(size):
            raise click.BadParameter(f"{name} is given two sizes. Keep one.")
    return sizes


def loras(
    ctx: click.Context, param: click.Parameter, given: tuple[str, ...]
) -> list[tuple[Path, float]]:
    found = []
    for entry in given:
        path, colon, scale = entry.rpartition(":")
        if not colon or Path(entry).expanduser().exists() or entry.lower().endswith(".safetensors"):
            path, scale = entry, "1"
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)", scale):
            raise click.BadParameter(
                f"the scale '{scale}' is not a number, as in style.safetensors:0.8."
            )
        file = Path(path).expanduser()
        found.append(
            (file / "pytorch_lora_weights.safetensors" if file.is_dir() else file, float(scale))
        )
    return found


def settings(ctx: click.Context, param: click.Parameter, given: tuple[str, ...]) -> Any:
    found = {}
    for entry in given:
        name, equals, text = entry.partition("=")
        if not name or not equals:
            raise click.BadParameter(f"'{entry}' is not NAME=VALUE, as in noise_level=30.")
        found[name] = text
        with contextlib.suppress(ValueError):
            found[name] = json.loads(text)
    return found or None


def picture_size(ctx: click.Context, param: click.Parameter, given: str | None) -> dict[str, int]:
    match = re.fullmatch(r"([1-9]\d*)(?:\s*x\s*([1-9]\d*))?", (given or "").strip().lower())
    if given is not None and match is None:
        raise click.BadParameter(f"'{given}' is not a size such as 512 or 768x512.")
    return {"width": int(match[1]), "height": int(match[2] or match[1])} if match else {}


def combine(*decorators: Decorator) -> Decorator:
    def apply(command: Any) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply


def reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Add --json and -v, and run the command with a `Terminal` as its first argument."""

    @click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")
    @click.option(
        "-v", "--verbose", is_flag=True, help="Show other libraries' warnings and errors."
    )
    @functools.wraps(command)
    def run(as_json: bool, verbose: bool, **given: Any) -> None:
        from export_model.cli.terminal import working

        with working(as_json, verbose) as terminal:
            command(terminal, **given)

    return run


def shape(text: str) -> Decorator:
    return click.option("--shape", multiple=True, metavar="NAME=SIZE", callback=_sizes, help=text)


_PROVIDER = click.Choice(PROVIDERS, case_sensitive=False)
provider = click.option(
    "--provider", type=_PROVIDER, help="Where to run. [default: where it was built to run]"
)
providers = click.option(
    "--provider",
    "providers",
    type=_PROVIDER,
    multiple=True,
    help="Where to validate; repeatable. [default: all that work here]",
)
floors = combine(
    click.option(
        "--min-snr",
        type=float,
        metavar="DB",
        help="The threshold on each output's RMS over its error's. "
        "[default: 30 in a lower precision, 60 in fp32]",
    ),
    click.option(
        "--min-psnr",
        type=float,
        metavar="DB",
        help="The threshold on PSNR. Alone, it replaces every other threshold. "
        "[default: 35 in a lower precision, 80 in fp32]",
    ),
    click.option(
        "--max-kl",
        type=float,
        metavar="NATS",
        help="The limit on the KL divergence of a model that writes text. "
        "[default: 0.01 in int8, 0.1 in int4]",
    ),
    click.option(
        "--min-agreement",
        type=float,
        metavar="PART",
        help="How often its top token must be the original's. [default: 0.9 in int8, 0.75 in int4]",
    ),
)
building = combine(
    click.option(
        "-o",
        "--output",
        type=UserPath(),
        metavar="DIR",
        help="[default: onnx/<model>-<kind>[-<precision>]]",
    ),
    *(click.option(f"--{name}", is_flag=True, help=entry.help) for name, entry in SCHEMES.items()),
    click.option(
        "--fp16-io", is_flag=True, help="Make inputs and outputs fp16 too, where that is safe."
    ),
    click.option(
        "--keep-fp32",
        multiple=True,
        metavar="REGEX",
        help="Keep matching modules or nodes in fp32; repeatable.",
    ),
    click.option(
        "--optimize-for",
        type=click.Choice(TARGETS, case_sensitive=False),
        default=DEFAULT_TARGET,
        show_default=True,
        help="The provider to build the graph for.",
    ),
    click.option(
        "--tune", is_flag=True, help="Choose each layer's form by timing it on this machine."
    ),
    click.option(
        "--processor",
        type=click.Choice(PROCESSORS, case_sensitive=False),
        help="The kind of CPU to plan for: x86 without or with 8-bit dot products, or ARM, which "
        "also sums fp16 in fp16. [default: this machine's]",
    ),
    click.option(
        "--max-weight-growth",
        type=float,
        metavar="FACTOR",
        help="How much the cpu target may enlarge the weights; 1 for not at all. "
        "[default: by 900 MB]",
    ),
    click.option(
        "--opset", type=int, metavar="N", help="The ONNX opset, from 17 to 23. [default: 20]"
    ),
    click.option(
        "--single-file", is_flag=True, help="Put the weights inside model.onnx, if under 2 GB."
    ),
    shape("Fix a dynamic axis: batch, height, width, frames or sequence; repeatable."),
    click.option(
        "--inputs",
        type=UserPath(),
        multiple=True,
        metavar="PATH",
        help="Your own data for calibration and validation: an .npz sample (.npy for one input), "
        "a .txt file of sentences, or a folder of images; repeatable.",
    ),
    providers,
    floors,
    click.option(
        "--validate/--no-validate", default=True, help="Compare with the original. [default: on]"
    ),
    click.option("--skip", multiple=True, metavar="PASS", help="Leave out a pass; repeatable."),
)
