"""Running a graph on texts: prompts, truncation, batching and padding, as sentence-transformers."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from export_model.errors import InputError
from export_model.runtime.model import Model
from export_model.runtime.text.export import TextExport
from export_model.runtime.text.sentence_config import (
    SIZE_OPTIONS,
    SentenceConfig,
    add_lowercasing,
    length_limit,
    template_suffix,
)
from export_model.runtime.text.tokenizer import (
    MISMATCH_KEY,
    USE_TRANSFORMERS,
    SavedTokenizer,
    Text,
    Tokens,
)
from export_model.shapes.arrays import Arrays

_INPUTS = {"input_ids", "attention_mask", "token_type_ids"}
_TOKENIZER_SETTINGS = {"model_max_length", "padding_side", "truncation_side"}
_CALL_OPTIONS = {*SIZE_OPTIONS, "add_special_tokens", "pad_to_multiple_of", "padding_side"}


class TextEncoder:
    """An export that gives one row of its `output` for each text."""

    def __init__(
        self,
        export: TextExport,
        output: str,
        provider: str | None,
        threads: int | None,
        max_length: int | None,
    ) -> None:
        self._export, self._output = export, output
        self.config = SentenceConfig(export.folder)
        if others := {port.name for port in export.report.inputs} - _INPUTS:
            raise InputError(
                f"{export.folder} takes '{min(others)}', which does not come from a text.",
                "Use export_model.load().",
            )
        self.tokenizer = export.tokenizer()
        self._template_options = self.config.template_options
        self._restores_suffix = self._template_options.pop("restore_suffix", True)
        self._options = self._read_options()
        if self.config.transformer_config.get("do_lower_case"):
            add_lowercasing(self.tokenizer.backend)
        self.max_length = self._truncate_to(max_length)
        pad_token = self.tokenizer.special_tokens.get("pad_token")
        self._pad_id = self.tokenizer.backend.token_to_id(pad_token) if pad_token else None
        self.model = Model(export.file, provider, threads=threads)

    def _read_options(self) -> dict[str, Any]:
        """Merge the tokenizer's settings with the keywords that sentence-transformers adds."""
        config, call = self.config, self.config.call_options
        loading = config.tokenizer_arguments
        unknown = call.keys() - _CALL_OPTIONS
        if not config.has_head:  # a sentence model's tokenizer was saved with these applied
            unknown |= loading.keys() - _TOKENIZER_SETTINGS
        if unknown:
            raise InputError(
                f"{config.folder} sets the tokenizer's '{min(unknown)}', which needs transformers.",
                USE_TRANSFORMERS,
            )
        if config.uses_chat_template:
            template = self._template_options
            call |= {name: template.pop(name) for name in SIZE_OPTIONS if name in template}
        saved = {
            name: x for name, x in self.tokenizer.config.items() if name in _TOKENIZER_SETTINGS
        }
        return saved | loading | {name: x for name, x in call.items() if x is not None}

    def _truncate_to(self, max_length: int | None) -> int | None:
        """Set the length to the user's or else the checkpoint's, and return it."""
        options, backend = self._options, self.tokenizer.backend
        strategy = options.get("truncation")
        if max_length is not None:
            require_count("max_length", max_length, backend.num_special_tokens_to_add(True) + 1)
        elif strategy in (None, False, "do_not_truncate"):
            return None
        saved = max_length or self.config.max_length
        length = length_limit(saved, options.get("model_max_length"), self.config.positions)
        if length is None:
            return None
        backend.enable_truncation(
            length,
            strategy=strategy if strategy in ("only_first", "only_second") else "longest_first",
            direction=options.get("truncation_side", "right"),
        )
        return int(length)

    def __call__(self, texts: Sequence[Text], prompt: str, batch_size: int) -> np.ndarray:
        """Return the output in fp32, with a row for each text, in their order."""
        require_count("batch_size", batch_size, 1)
        if not isinstance(prompt, str):
            raise InputError(f"The prompt is a {type(prompt).__name__}.", "Pass a str.")
        batch_size = min(batch_size, self._largest(0) or batch_size)
        width = next(port.shape for port in self.model.outputs if port.name == self._output)
        if not texts:
            return np.zeros((0, width[1] if width and isinstance(width[1], int) else 0), np.float32)
        # Texts of like length need little padding. The batches are sentence-transformers' own.
        order = np.argsort(
            [-len(text if isinstance(text, str) else "".join(text)) for text in texts]
        )
        results: dict[int, np.ndarray] = {}
        for start in range(0, len(texts), batch_size):
            indices = order[start : start + batch_size].tolist()
            rows = self._tokenize([texts[index] for index in indices], prompt)
            for group in self._paddable_groups(dict(zip(indices, rows, strict=True))):
                outputs = self.model(self._inputs(list(group.values())))[self._output]
                results.update(zip(group, outputs, strict=False))  # the filler rows are dropped
        return np.stack([results[index] for index in range(len(texts))], dtype=np.float32)

    def prompt_length(self, prompt: str) -> int:
        """Count the tokens that a pooling skips, if it does not include the prompt."""
        if not prompt or self.config.uses_chat_template:
            return 0
        ((ids, _),) = self._tokenize([prompt], "")
        last = self.tokenizer.backend.get_added_tokens_decoder().get(ids[-1]) if ids else None
        return len(ids) - bool(last and last.special)

    def _tokenize(self, texts: Sequence[Text], prompt: str) -> list[Tokens]:
        if self.config.uses_chat_template:
            return self._tokenize_as_chats(texts, prompt)
        prompted = [prompt + x if isinstance(x, str) else (prompt + x[0], x[1]) for x in texts]
        return self.tokenizer.encode(prompted, self._options.get("add_special_tokens", True))

    def _tokenize_as_chats(self, texts: Sequence[Text], prompt: str) -> list[Tokens]:
        """Apply the chat template. A truncated text keeps its suffix, which may be pooled."""

        def rendered(text: Text) -> str:
            chat = self.config.messages(str(text), prompt, self.tokenizer.chat_template)
            return self.tokenizer.render(chat, **self._template_options)

        rows = self.tokenizer.encode([rendered(text) for text in texts], add_special_tokens=False)
        cut = [ids for ids, _ in rows if len(ids) == self.max_length and self._restores_suffix]
        if cut:
            whole = self._untruncated
            suffix = template_suffix(lambda x: whole.encode([rendered(x)], False)[0].ids)
            for ids in cut:
                ids[max(len(ids) - len(suffix), 0) :] = suffix[-len(ids) :]
        return rows

    @functools.cached_property
    def _untruncated(self) -> SavedTokenizer:
        """A second tokenizer, since other threads may be using the first one's truncation."""
        return self._export.tokenizer()

    @property
    def _can_pad(self) -> bool:
        knows_side = "padding_side" in self._options or MISMATCH_KEY in self.tokenizer.config
        return self._pad_id is not None and knows_side

    def _paddable_groups(self, rows: dict[int, Tokens]) -> Iterator[dict[int, Tokens]]:
        """Yield the batch. Without a way to pad, yield its rows of each length."""
        if self._can_pad:
            yield rows
        elif self._pad_id is None:  # a classifier may then refuse any batch
            yield from ({index: row} for index, row in rows.items())
        else:
            for length in {len(row.ids) for row in rows.values()}:
                yield {index: row for index, row in rows.items() if len(row.ids) == length}

    def _inputs(self, rows: list[Tokens]) -> Arrays:
        """Pad the rows, and repeat the last one, to reach sizes that the export supports."""
        length = self._padded_length(max(len(row.ids) for row in rows))
        rows = rows + rows[-1:] * (self._supported(0, len(rows)) - len(rows))
        arrays = {name: np.zeros((len(rows), length), np.int64) for name in _INPUTS}
        arrays["input_ids"][:] = self._pad_id or 0
        is_left = self._options.get("padding_side") == "left"
        for index, (ids, type_ids) in enumerate(rows):
            span = index, slice(length - len(ids), None) if is_left else slice(len(ids))
            arrays["input_ids"][span], arrays["token_type_ids"][span] = ids, type_ids
            arrays["attention_mask"][span] = 1
        return {port.name: arrays[port.name] for port in self.model.inputs}

    def _padded_length(self, longest: int) -> int:
        wanted = longest
        if self._options.get("padding") == "max_length":
            wanted = max(wanted, self.max_length or 0)
        wanted += -wanted % (self._options.get("pad_to_multiple_of") or 1)
        length, limit = self._supported(1, wanted), self._largest(1)
        if limit is not None and wanted > limit:
            raise InputError(
                f"A text has {wanted:,} tokens, and {self._export.folder} takes at most {limit:,}.",
                f"To truncate texts there, pass max_length={limit} when you load it.",
            )
        has_mask = any(port.name == "attention_mask" for port in self.model.inputs)
        if (length > longest and not self._can_pad) or (length > wanted and not has_mask):
            lacks = "attention mask" if self._can_pad else "padding token or side"
            raise InputError(
                f"A text of {longest:,} tokens must be padded to {length:,}, but "
                f"{self._export.folder} has no {lacks}.",
                "Export again, without a fixed sequence length.",
            )
        return length

    def _rule(self, axis: int) -> dict[str, int]:
        """Return the "minimum", "limit" and "multiple" of the batch (0) or the sequence (1)."""
        size = (self.model.inputs[0].shape or [None, None])[axis]
        if isinstance(size, int):
            return {"minimum": size, "limit": size}
        return self._export.report.axis_rules.get(str(size), {})

    def _supported(self, axis: int, size: int) -> int:
        """Round a size up to the next that the axis may have."""
        rule = self._rule(axis)
        size = max(size, rule.get("minimum", 0), 1)
        return size + -size % rule.get("multiple", 1)

    def _largest(self, axis: int) -> int | None:
        rule = self._rule(axis)
        return rule["limit"] - rule["limit"] % rule.get("multiple", 1) if "limit" in rule else None


def require_count(name: str, value: object, minimum: int) -> None:
    if not isinstance(value, int | np.integer) or value < minimum:
        raise InputError(f"{name} is {value!r}.", f"Give a whole number of at least {minimum}.")


def as_items(texts: object) -> list[object]:
    """Return the items of a list, an array or any other iterable of texts."""
    name = type(texts).__name__
    if hasattr(texts, "columns"):  # iterating over a table gives its columns
        raise InputError(
            f"A {name} is a table, not a list of texts.",
            'Pass one column, as in table["text"], or a list of pairs.',
        )
    if isinstance(texts, set | frozenset):
        raise InputError(f"A {name} has no order for the results to follow.", "Pass a list.")
    if isinstance(texts, bytes | Mapping) or not isinstance(texts, Iterable):
        raise InputError(f"A {name} is not a text.", "Pass a str, or a list of them.")
    return list(texts)
