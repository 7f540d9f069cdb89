"""`export-model`. It exports a model, unless the name of another command takes KIND's place."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import CompletionItem

import export_model
from export_model.cli import options
from export_model.cli.commands.bench import bench
from export_model.cli.commands.generate import generate
from export_model.cli.commands.inspect import inspect
from export_model.cli.commands.package import package
from export_model.cli.commands.run import run
from export_model.kinds import DEFAULT_MODEL, KINDS, parse_request
from export_model.options import Options

if TYPE_CHECKING:
    from export_model.cli.terminal import Terminal

_EXAMPLES = """\b
Examples:
  export-model --fp16 diffusers-unet
  export-model diffusers-unet --model ./my-pipeline --fp16 --optimize-for cuda
  export-model transformers --model google/vit-base-patch16-224 --optimize-for cpu
  export-model --fp16 diffusers-pipeline --model model.safetensors --lora style.safetensors:0.8
  export-model transformers --model openai/whisper-tiny --task automatic-speech-recognition
  export-model my_model.py:build -o onnx/mine
  export-model optimize model.onnx --fp16
  export-model validate onnx/ddpm-cifar10-32-diffusers-unet-fp16 --provider cuda

\b
Exit status: 0 success; 1 the export or its validation failed; 2 bad arguments or input;
3 a provider asked for by name cannot run here.
"""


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


@options.command(example="onnx/my-classifier --inputs reviews.csv --model ./my-classifier")
@click.argument("folder", metavar="DIR", type=options.UserPath())
@options.inputs("Compare with the source model on your own data")
@click.option(
    "--model",
    metavar="ID_OR_PATH",
    help="The source model: a checkpoint, an ONNX file, FILE.py:FACTORY or FILE.pt2. "
    "[default: the hub model that was exported]",
)
@options.loras("A LoRA that was merged at export")
@options.trust_remote_code
@click.option("--config", metavar="ID_OR_DIR", help="Where a single file's configs are.")
@options.providers
@options.thresholds
@options.with_terminal
def validate(terminal: Terminal, folder: Path, inputs: tuple[Path, ...], **flags: Any) -> None:
    """Validate an export again, on this machine or on your own data."""
    from export_model.workflow.revalidation import validate_folder

    source = {name: flags.pop(name) for name in ("model", "loras", "config", "trust_remote_code")}
    chosen = Options.from_keywords(**flags)
    terminal.show_report(validate_folder(folder, chosen, inputs or None, **source))


COMMANDS = {str(x.name): x for x in (optimize, validate, inspect, bench, run, generate, package)}


class _Main(click.Command):
    """A command that hands over to one of `COMMANDS`, if its first positional argument names one.

    `click.Group` cannot do this. It has no default command, and would refuse a command's own
    options before its name, as in `export-model --int8 optimize model.onnx`.
    """

    def make_context(
        self,
        info_name: str | None,
        args: list[str],
        parent: click.Context | None = None,
        **extra: Any,
    ) -> click.Context:
        index = self._first_positional(args)
        if index is not None and args[index] in COMMANDS:
            rest = args[:index] + args[index + 1 :]
            return COMMANDS[args[index]].make_context(
                f"{info_name} {args[index]}", rest, parent, **extra
            )
        return super().make_context(info_name, args, parent, **extra)

    def invoke(self, ctx: click.Context) -> object:
        return super().invoke(ctx) if ctx.command is self else ctx.command.invoke(ctx)

    def _first_positional(self, args: list[str]) -> int | None:
        """Return the index of the first argument that is neither an option nor its value."""
        own_options = [param for param in self.params if isinstance(param, click.Option)]
        take_a_value = {name for param in own_options if not param.is_flag for name in param.opts}
        for index, arg in enumerate(args):
            if not arg.startswith("-") and (index == 0 or args[index - 1] not in take_a_value):
                return index
        return None

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        rows = [(name, command.get_short_help_str(80)) for name, command in COMMANDS.items()]
        with formatter.section("Other commands, each with its own --help"):
            formatter.write_dl(rows)
        super().format_epilog(ctx, formatter)


def _complete_kind(ctx: click.Context, param: click.Parameter, prefix: str) -> list[CompletionItem]:
    words = [word for word in (*KINDS, *COMMANDS) if word.startswith(prefix) and "FILE" not in word]
    return [CompletionItem(word) for word in words] or [CompletionItem(prefix, type="file")]


@click.command(
    "export-model",
    cls=_Main,
    context_settings=options.SETTINGS,
    no_args_is_help=True,
    epilog=_EXAMPLES,
    help="Export a PyTorch model to ONNX, optimize it, and validate it against the original.\n\n"
    + "\b\nKIND is one of:\n"
    + "\n".join(f"  {kind}" for kind in KINDS),
)
@click.argument("kind", shell_complete=_complete_kind)
@click.option(
    "--model",
    metavar="ID_OR_DIR",
    help="Hub id or folder of a model, pipeline or PEFT adapter, or a .safetensors file. "
    f"[default: {DEFAULT_MODEL}]",
)
@click.option(
    "--task",
    metavar="NAME",
    help="A transformers model's task, such as text-generation or feature-extraction. "
    "[default: what its config says]",
)
@click.option("--subfolder", metavar="NAME", help="The model's folder within --model.")
@click.option("--revision", metavar="REF", help="A branch, tag or commit of a hub model.")
@click.option("--variant", metavar="NAME", help="Which weights to load, such as fp16.")
@click.option(
    "--config",
    metavar="ID_OR_DIR",
    help="Where a single file's configs are. [default: its base model's]",
)
@options.loras("Merge a LoRA, or a PEFT adapter by folder or hub id")
@options.trust_remote_code
@click.option("--vae", metavar="ID_OR_PATH", help="Swap in this VAE.")
@click.option("--controlnet", metavar="ID_OR_PATH", help="Add this ControlNet to a pipeline.")
@click.option("--residuals", is_flag=True, help="Give a UNet inputs for a ControlNet's residuals.")
@click.option(
    "--no-safety-checker",
    is_flag=True,
    help="Leave out a pipeline's safety checker and watermarker.",
)
@options.build_options
@click.version_option(export_model.__version__, prog_name="export-model")
@options.with_terminal
def main(
    terminal: Terminal, kind: str, output: Path | None, inputs: tuple[Path, ...], **flags: Any
) -> None:
    chosen = Options.from_keywords(**{name: flags.pop(name) for name in Options.keywords()})
    request = parse_request(kind, list(COMMANDS), samples=inputs, **flags)
    from export_model.workflow.jobs import export_request  # slow, so check the flags first

    terminal.show_report(export_request(request, chosen, output))
