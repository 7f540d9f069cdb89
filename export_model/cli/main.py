"""`export-model`. Exporting is the command itself, and the others are words in KIND's place."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click
from click.shell_completion import CompletionItem

import export_model
from export_model.cli import options
from export_model.cli.commands import COMMANDS
from export_model.errors import InputError, unknown
from export_model.kinds import DEFAULT_MODEL, KINDS, Request
from export_model.options import Options

_EXAMPLES = """\b
Examples:
  export-model --fp16 diffusers-unet
  export-model diffusers-unet --model ./my-pipeline --fp16 --optimize-for cuda
  export-model transformers --model google/vit-base-patch16-224 --optimize-for cpu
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
                [(str(name), command.get_short_help_str(80)) for name, command in COMMANDS.items()]
            )
        super().format_epilog(ctx, formatter)


def _complete_kind(ctx: click.Context, param: click.Parameter, begun: str) -> list[CompletionItem]:
    words = [
        CompletionItem(word) for word in (*KINDS, *COMMANDS) if word and word.startswith(begun)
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
    help=f"Hub id, pipeline folder or component folder. [default: {DEFAULT_MODEL}]",
)
@click.option("--subfolder", metavar="NAME", help="The model's folder within --model.")
@click.option("--revision", metavar="REF", help="A branch, tag or commit of a hub model.")
@click.option("--variant", metavar="NAME", help="Which weights to load, such as fp16.")
@options.building
@options.reporting
@click.version_option(export_model.__version__, prog_name="export-model")
def main(
    kind: str,
    model: str | None,
    subfolder: str | None,
    revision: str | None,
    variant: str | None,
    output: Path | None,
    shape: dict[str, int],
    inputs: tuple[Path, ...],
    as_json: bool,
    verbose: bool,
    **building: Any,
) -> None:
    from export_model.cli.terminal import working

    with working(as_json, verbose) as terminal:
        if kind.lower() not in KINDS:
            raise unknown("kind", kind, [*KINDS, *map(str, COMMANDS)])
        kind = kind.lower()
        if model is None and kind != "diffusers-unet":
            raise InputError(f"{kind} has no default model.", "Give --model a hub id or a folder.")
        chosen = Options(**building)
        request = Request(
            kind,
            DEFAULT_MODEL if model is None else model,
            subfolder,
            revision,
            variant,
            shape,
            samples=inputs,
        )
        from export_model.workflow.jobs import export_request

        terminal.show_report(export_request(request, chosen, output, terminal.stage))
