"""`export-model`. Exporting is the command itself, and the others are words in KIND's place."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.shell_completion import CompletionItem

import export_model
from export_model.cli import options
from export_model.cli.commands.definitions import COMMANDS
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


class _Main(click.Command):
    def make_context(
        self, info_name: str | None, args: list[str], parent: Any = None, **extra: Any
    ) -> click.Context:
        index = self._first_word(args)
        if index is not None and args[index] in COMMANDS:
            rest = args[:index] + args[index + 1 :]
            return COMMANDS[args[index]].make_context(
                f"{info_name} {args[index]}", rest, parent, **extra
            )
        return super().make_context(info_name, args, parent, **extra)

    def invoke(self, ctx: click.Context) -> Any:
        return super().invoke(ctx) if ctx.command is self else ctx.command.invoke(ctx)

    def _first_word(self, args: list[str]) -> int | None:
        """Where the first argument is that is neither an option nor an option's value."""
        valued = {
            name
            for p in self.params
            if isinstance(p, click.Option) and not p.is_flag
            for name in p.opts
        }
        words = (
            i
            for i, arg in enumerate(args)
            if not arg.startswith("-") and (not i or args[i - 1] not in valued)
        )
        return next(words, None)

    def format_epilog(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Other commands, each with its own --help"):
            formatter.write_dl(
                [(name, command.get_short_help_str(80)) for name, command in COMMANDS.items()]
            )
        super().format_epilog(ctx, formatter)


def _complete_kind(ctx: click.Context, param: click.Parameter, begun: str) -> list[CompletionItem]:
    words = [
        CompletionItem(word)
        for word in (*KINDS, *COMMANDS)
        if word.startswith(begun) and "FILE" not in word
    ]
    return words or [CompletionItem(begun, type="file")]


@click.command(
    "export-model",
    cls=_Main,
    context_settings=options.SETTINGS,
    no_args_is_help=True,
    epilog=_EXAMPLES,
    help="Export a PyTorch model to ONNX, optimize it, and check it against the original.\n\n"
    + "\b\nKIND is one of:\n"
    + "\n".join(f"  {kind}" for kind in KINDS),
)
@click.argument("kind", shell_complete=_complete_kind)
@click.option(
    "--model",
    metavar="ID_OR_DIR",
    help=f"Hub id, pipeline or component folder, or .safetensors file. [default: {DEFAULT_MODEL}]",
)
@click.option(
    "--task",
    metavar="NAME",
    help="What a transformers model is to do, such as text-generation or feature-extraction. "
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
@click.option(
    "--lora",
    "loras",
    multiple=True,
    metavar="PATH[:SCALE]",
    callback=options.loras,
    help="Merge a LoRA; repeatable.",
)
@click.option("--vae", metavar="ID_OR_PATH", help="Swap in this VAE.")
@click.option("--controlnet", metavar="ID_OR_PATH", help="Add this ControlNet to a pipeline.")
@click.option("--residuals", is_flag=True, help="Give a UNet inputs for a ControlNet's residuals.")
@click.option(
    "--no-safety-checker",
    is_flag=True,
    help="Leave out a pipeline's safety checker and watermarker.",
)
@options.building
@click.option(
    "--cache/--no-cache",
    default=True,
    help="Reuse this architecture's captured graph. [default: on]",
)
@click.version_option(export_model.__version__, prog_name="export-model")
@options.reporting
def main(
    terminal: Terminal, kind: str, output: Path | None, inputs: tuple[Path, ...], **given: Any
) -> None:
    chosen = Options.from_keywords(**{name: given.pop(name) for name in Options.keywords()})
    request = parse_request(kind, list(COMMANDS), samples=inputs, **given)
    from export_model.workflow.jobs import export_request  # slow, so mistakes are told first

    terminal.show_report(export_request(request, chosen, output))
