"""An export's tokenizer and chat template, run by the `tokenizers` and `jinja2` packages."""

from __future__ import annotations

import functools
import json
import warnings
from collections.abc import Mapping, Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
import jinja2.ext
import jinja2.sandbox
import tokenizers

from export_model.errors import InputError, first_line
from export_model.folder.checksums import has_changed
from export_model.folder.layout import read_config
from export_model.logs import ExportWarning
from export_model.report import Report

FILE, CONFIG, TEMPLATE = "tokenizer.json", "tokenizer_config.json", "chat_template.jinja"
MISMATCH_KEY = "needs_transformers"
"""The key in an export's tokenizer_config.json for why tokenizer.json alone will not do, or false.

Without the key, the tokens are unverified, and the padding side may be missing from the config.
"""
USE_TRANSFORMERS = "Install export-model with all its dependencies, and use load_pipeline()."
Text = str | tuple[str, str]
"""One text, or a pair."""


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: list[int]


def require_exported_tokenizer(folder: Path, report: Report) -> None:
    """Refuse a tokenizer that the export did not write. Its config and template may be edited.

    transformers may ignore parts of a checkpoint's own tokenizer.json, so that file proves nothing.
    """
    config = read_config(folder / CONFIG)
    if FILE not in report.files:
        reason = config.get(MISMATCH_KEY)
        raise InputError(
            f"{folder} was exported without a {FILE}{f', since {reason}' if reason else ''}.",
            USE_TRANSFORMERS
            if CONFIG in report.files
            else "Save the tokenizer in the checkpoint's folder, and export again.",
        )
    if has_changed(folder, report, FILE):
        raise InputError(
            f"{folder / FILE} has changed since the export, so it may give other tokens.",
            "Copy the whole folder again, or export again.",
        )
    if MISMATCH_KEY not in config:
        warnings.warn(
            f"The {FILE} of {folder} was never compared with transformers' tokenizer, so it may "
            "give other tokens. Export again to check it.",
            ExportWarning,
            stacklevel=1,
        )


class SavedTokenizer:
    """Gives the tokens that transformers' tokenizer gives, as was checked at export."""

    def __init__(self, folder: Path) -> None:
        self.config = read_config(folder / CONFIG)
        if reason := self.config.get(MISMATCH_KEY):
            cause = f"Only transformers can tokenize for {folder}: {reason}."
            raise InputError(cause, USE_TRANSFORMERS)
        try:
            self.backend = tokenizers.Tokenizer.from_file(str(folder / FILE))
        except Exception as error:  # the package has no class of its own
            raise InputError(
                f"The {FILE} of {folder} does not load: {first_line(error)}",
                "Upgrade the tokenizers package, or export again.",
            ) from error
        self.backend.no_padding()  # the file holds the settings of the last call before saving
        self.backend.no_truncation()
        self.backend.encode_special_tokens = bool(self.config.get("split_special_tokens"))
        template = folder / TEMPLATE
        self.chat_template = template.read_text("utf-8") if template.is_file() else None

    @functools.cached_property
    def special_tokens(self) -> dict[str, str]:
        """The special tokens by name, such as "pad_token"."""
        named = {name: x for name, x in self.config.items() if name.endswith("_token")}
        return {name: token for name, token in named.items() if isinstance(token, str)}

    def encode(self, texts: Sequence[Text], add_special_tokens: bool = True) -> list[Tokens]:
        try:
            rows = self.backend.encode_batch(list(texts), add_special_tokens=add_special_tokens)
        except TypeError as error:
            raise InputError(
                "A text is not valid Unicode: it holds a lone surrogate.",
                "Decode it with the encoding that it was saved in.",
            ) from error
        except Exception as error:
            cause = f"A text cannot be tokenized: {first_line(error)}"
            raise InputError(cause, "Check the model's truncation settings.") from error
        return [Tokens(row.ids, row.type_ids) for row in rows]

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(list(ids), skip_special_tokens=True)

    def render(self, messages: Sequence[Mapping[str, object]], **variables: object) -> str:
        """Apply the chat template to a conversation."""
        defaults = {"tools": None, "documents": None, "add_generation_prompt": False}
        try:
            template = _compiled(self.chat_template)
            return template.render(self.special_tokens | defaults | variables, messages=messages)
        except Exception as error:  # a template may raise anything
            raise InputError(
                f"The chat template refuses this: {first_line(error)}",
                "Leave out the system prompt. To generate without the template, add --raw.",
            ) from error


class _GenerationTag(jinja2.ext.Extension):
    """`{% generation %}` marks the assistant's text for training, and changes no output."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: jinja2.parser.Parser) -> jinja2.nodes.Node:
        parser.stream.skip()
        return jinja2.nodes.Scope(parser.parse_statements(("name:endgeneration",), True))


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """The `tojson` filter. Unlike Jinja's own, it does not escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


@functools.lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    """Compile a template in a sandbox, with the additions that chat templates rely on."""
    environment = jinja2.sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, jinja2.ext.loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    functions = {"raise_exception": _raise_exception, "strftime_now": _now}
    return environment.from_string(source, functions)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
