"""Options that several commands share."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from pathlib import Path

import click

from export_model.catalog import DEFAULT_TARGET, PROCESSORS, PROVIDERS, SCHEMES, TARGETS
from export_model.errors import needing_all_packages

Callback = Callable[..., None]
Decorator = Callable[[Callback], Callback]
SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


class UserPath(click.Path):
    """A path in which ~ is expanded. Whether it exists is checked where the remedy is known."""

    def convert(
        self, value: object, param: click.Parameter | None, ctx: click.Context | None
    ) -> Path:
        if not str(value):
            self.fail("the path is empty.", param, ctx)
        return Path(str(value)).expanduser()


def _parse_sizes(
    ctx: click.Context, param: click.Parameter, values: tuple[str, ...]
) -> dict[str, int]:
    sizes: dict[str, int] = {}
    for entry in (entry for value in values for entry in value.split(",")):
        name, _, size = (text.strip() for text in entry.partition("="))
        if not name or not size.isdecimal() or int(size) < 1:
            raise click.BadParameter(
                f"'{entry}' is not NAME=SIZE with a size of at least 1, as in batch=2."
            )
        if name.lower() in ("batch", "height", "width", "frames", "sequence"):
            name = name.lower()
        if sizes.setdefault(name, int(size)) != int(size):
            raise click.BadParameter(f"{name} is given two sizes. Keep one.")
    return sizes


def _parse_loras(
    ctx: click.Context, param: click.Parameter, entries: tuple[str, ...]
) -> list[tuple[Path, float]]:
    loras = []
    for entry in entries:
        path, colon, scale = entry.rpartition(":")
        if not colon or Path(entry).expanduser().exists() or entry.lower().endswith(".safetensors"):
            path, scale = entry, "1"
        if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)", scale):
            raise click.BadParameter(
                f"the scale '{scale}' is not a number, as in style.safetensors:0.8."
            )
        # Without its "./", a path that is mistyped would be taken for a hub id.
        file = Path(path).absolute() if path.startswith(".") else Path(path).expanduser()
        if file.is_dir() and not (file / "adapter_config.json").is_file():
            file /= "pytorch_lora_weights.safetensors"
        loras.append((file, float(scale)))
    return loras


def _combine(*decorators: Decorator) -> Decorator:
    def apply(callback: Callback) -> Callback:
        for decorator in reversed(decorators):
            callback = decorator(callback)
        return callback

    return apply


def command(example: str) -> Callable[[Callback], click.Command]:
    """Turn a function into a command whose --help ends with these example arguments."""

    def define(callback: Callback) -> click.Command:
        epilog = f"Example: export-model {callback.__name__} {example}"
        return click.command(context_settings=SETTINGS, epilog=epilog)(callback)

    return define


def with_terminal(callback: Callback) -> Callback:
    """Add --json and -v, and run the command with a `Terminal` as its first argument."""

    @click.option("--json", "as_json", is_flag=True, help="Print only JSON on standard output.")
    @click.option(
        "-v", "--verbose", is_flag=True, help="Log each decision, and other libraries' warnings."
    )
    @functools.wraps(callback)
    def run(as_json: bool, verbose: bool, **arguments: object) -> None:
        from export_model.cli.terminal import open_terminal

        with open_terminal(as_json, verbose) as terminal, needing_all_packages():
            callback(terminal, **arguments)

    return run


def output(metavar: str, text: str, required: bool = False) -> Decorator:
    return click.option(
        "-o", "--output", type=UserPath(), metavar=metavar, help=text, required=required
    )


def shape(text: str) -> Decorator:
    return click.option(
        "--shape", multiple=True, metavar="NAME=SIZE", callback=_parse_sizes, help=text
    )


def inputs(purpose: str) -> Decorator:
    text = (
        f"{purpose}: texts in a .txt, .csv or .jsonl file, images or sounds or a folder of them, "
        "or an .npz sample (.npy for one input); repeatable."
    )
    return click.option("--inputs", type=UserPath(), multiple=True, metavar="PATH", help=text)


def loras(purpose: str) -> Decorator:
    text = f"{purpose}; repeatable."
    return click.option(
        "--lora", "loras", multiple=True, metavar="PATH[:SCALE]", callback=_parse_loras, help=text
    )


trust_remote_code = click.option(
    "--trust-remote-code",
    is_flag=True,
    help="Run the Python code that comes with a transformers checkpoint. Read it first.",
)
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
thresholds = _combine(
    click.option(
        "--min-snr",
        type=float,
        metavar="DB",
        help="The threshold on each output's signal-to-noise ratio. "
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
        help="The limit on the KL divergence of a model that generates text. "
        "[default: 0.01 in int8 and bf16, 0.1 in int4]",
    ),
    click.option(
        "--min-agreement",
        type=float,
        metavar="FRACTION",
        help="The threshold on its top-1 agreement. [default: 0.9 in int8 and bf16, 0.75 in int4]",
    ),
)
build_options = _combine(
    output("DIR", "[default: onnx/<model>-<kind>[-<precision>]]"),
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
    click.option("--tune", is_flag=True, help="Choose each layer's algorithm by timing it here."),
    click.option(
        "--processor",
        type=click.Choice(PROCESSORS, case_sensitive=False),
        help="The kind of CPU to plan for: x86 without or with 8-bit dot products, or ARM, which "
        "also accumulates in fp16. [default: this machine's]",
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
    inputs("Your own data for calibration and validation"),
    click.option(
        "--outputs",
        multiple=True,
        metavar="NAME",
        help="Keep and validate only this output; repeatable. [default: all]",
    ),
    providers,
    thresholds,
    click.option(
        "--validate/--no-validate",
        default=True,
        help="Compare with the original model. [default: on]",
    ),
    click.option("--skip", multiple=True, metavar="PASS", help="Leave out a pass; repeatable."),
    click.option(
        "--cache/--no-cache",
        default=True,
        help="Keep the traced graph and quantization's measurements, and reuse them. [default: on]",
    ),
)
