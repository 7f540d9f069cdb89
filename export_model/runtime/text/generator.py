"""Generating text with a decoder-only export, in onnxruntime-genai."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import onnxruntime_genai as genai

from export_model.errors import INSTALL_ALL, ExportError, InputError, ProviderError, first_line
from export_model.folder.checksums import has_changed
from export_model.folder.layout import GENAI_CONFIG, read_config
from export_model.graph.files import load_graph
from export_model.providers.provider import ONNXRUNTIME, Provider
from export_model.runtime.model import runs_as_saved
from export_model.runtime.provider_choice import choose_provider, require_suitable
from export_model.runtime.text.chats import as_chat, turns_for
from export_model.runtime.text.export import TextExport
from export_model.runtime.text.genai_config import require_plain_config
from export_model.runtime.text.lengths import max_new_tokens, warn_cut_off
from export_model.runtime.text.tokenizer import SavedTokenizer
from export_model.runtime.weights import require_own_weights

_GENERATION_CONFIG = "generation_config.json"
_SAMPLING = ("do_sample", "temperature", "top_k", "top_p", "repetition_penalty")
_NEUTRAL_VALUES = {"guidance_scale": 1, "num_beams": 1, "encoder_repetition_penalty": 1}
_NEUTRAL_VALUES |= dict.fromkeys(
    (
        *("bad_words_ids", "begin_suppress_tokens", "suppress_tokens", "sequence_bias"),
        *("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty"),
        *("min_length", "min_new_tokens", "no_repeat_ngram_size", "stop_strings"),
        "encoder_no_repeat_ngram_size",
        *("penalty_alpha", "dola_layers", "token_healing", "watermarking_config"),
    ),
    0,
)
"""The settings that only transformers applies, each with the value at which it does nothing."""
_NEUTRAL_IN_SAMPLING = {
    "typical_p": 1,
    "min_p": 0,
    "top_h": 0,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
}


@dataclass
class GenaiGenerator:
    """An export with the user's settings. Those that are None come from its generation config."""

    export: TextExport
    provider: str | None
    seed: int
    max_tokens: int | None = None
    temperature: float | None = None
    beams: int | None = None
    raw: bool = False
    system: str | None = None

    def complete(self, prompt: str, show: Callable[[str], None]) -> str:
        """Continue a prompt, or answer it if there is a chat template. `show` gets each piece."""
        tokenizer, config = self.export.tokenizer(), read_config(self.export.folder / GENAI_CONFIG)
        ids = self._prompt_ids(tokenizer, prompt)
        search = self._search_options(config, len(ids))
        tokens, shown = list[int](), ""
        for token in self._tokens(ids, search):
            tokens.append(token)
            text = tokenizer.decode(tokens).rstrip("\ufffd")  # a character may take several tokens
            show(text[len(shown) :])
            shown = max(shown, text, key=len)
        text = tokenizer.decode(tokens)
        show(f"{text[len(shown) :]}\n")
        ends = config["model"]["eos_token_id"]
        has_ended = tokens[-1] in (ends if isinstance(ends, list) else [ends])
        if not has_ended:
            warn_cut_off(len(tokens))
        return text

    def _prompt_ids(self, tokenizer: SavedTokenizer, prompt: str) -> list[int]:
        if turns := turns_for(prompt, self.system, bool(tokenizer.chat_template) and not self.raw):
            chat = as_chat(turns, tokenizer.render)
            rendered = tokenizer.render(chat, add_generation_prompt=True)
            return tokenizer.encode([rendered], add_special_tokens=False)[0].ids
        return tokenizer.encode([prompt])[0].ids

    def _search_options(self, config: dict[str, Any], prompt_length: int) -> dict[str, Any]:
        """Return what overrides the config's search options. Refuse those that would be ignored."""
        context = config["model"]["context_length"]
        context = min(
            context, self.export.report.axis_rules.get("sequence", {}).get("limit", context)
        )
        length = prompt_length + max_new_tokens(self.max_tokens, prompt_length, context)
        _, folder, report = self.export
        saved = read_config(folder / _GENERATION_CONFIG)
        search = config["search"] | (
            saved if has_changed(folder, report, _GENERATION_CONFIG) else {}
        )
        options = {name: search[name] for name in _SAMPLING if search.get(name) is not None}
        options |= {"max_length": length, "num_beams": 1, "random_seed": self.seed % (1 << 31)}
        if options.get("top_k") == 0:  # genai would then ignore top_p
            options["top_k"] = config["model"]["vocab_size"]
        if self.temperature is not None:
            options["do_sample"] = self.temperature > 0
        if self.temperature:
            options["temperature"] = self.temperature
        for settings in (saved, config["search"]):
            beams = {"num_beams": self.beams} if self.beams else {}
            _refuse_unsupported(settings | beams, options.get("do_sample", False))
        return options

    def _tokens(self, ids: list[int], search: dict[str, Any]) -> Iterator[int]:
        """Yield each new token, up to and including the end token."""
        model = self._open()
        try:
            parameters = genai.GeneratorParams(model)
            parameters.set_search_options(**search)
            generator = genai.Generator(model, parameters)
            generator.append_tokens(ids)
            while not generator.is_done():
                generator.generate_next_token()
                yield int(generator.get_next_tokens()[0])
        except RuntimeError as error:
            cause = f"onnxruntime-genai cannot generate this: {first_line(error)}"
            raise ExportError(cause, INSTALL_ALL) from error

    def _open(self) -> Any:
        """Load the graph on the provider that `load` would choose, after the same checks."""
        file, folder, report = self.export
        graph = load_graph(file)
        require_own_weights(graph, file, report)
        require_plain_config(folder / GENAI_CONFIG, graph)
        provider = choose_provider(self.provider, report.optimize_for, graph, report)
        require_suitable(provider, graph, report, str(folder))
        if provider.runtime != ONNXRUNTIME or not runs_as_saved(provider, graph, report):
            raise ProviderError(
                f"onnxruntime-genai cannot run {folder} on {provider.name}.",
                "Export again with --optimize-for cpu, or install export-model with all its "
                "dependencies.",
            )
        genai.disable_telemetry_events()
        try:
            config = genai.Config(str(folder))
            # genai takes a prompt's padding tokens for padding. One prompt has none.
            config.overlay('{"model": {"pad_token_id": -1}}')
            config.clear_providers()
            if not provider.is_host:
                register_plugin(provider)
                config.append_provider(provider.name)
                for name, value in provider.settings(graph).items():
                    config.set_provider_option(provider.name, name, value)
            return genai.Model(config)
        except RuntimeError as error:
            raise ProviderError(
                f"onnxruntime-genai cannot load {folder} on {provider.name}: {first_line(error)}",
                "Install its build for that provider, such as onnxruntime-genai-cuda, or install "
                "export-model with all its dependencies.",
            ) from error


@functools.cache
def register_plugin(provider: Provider) -> None:
    """genai loads a copy of onnxruntime, which does not have the plugins of Python's."""
    if (library := provider.plugin_library()) is not None:
        genai.register_execution_provider_library(provider.onnxruntime_name, library)


def _refuse_unsupported(settings: dict[str, Any], samples: bool) -> None:
    for name, neutral in (_NEUTRAL_VALUES | (_NEUTRAL_IN_SAMPLING if samples else {})).items():
        is_token = name.endswith("_id") and settings.get(name) is not None
        if is_token or (settings.get(name) or neutral) != neutral:
            cause = f"Generating with {name}={settings[name]} needs the transformers package."
            raise InputError(cause, INSTALL_ALL)
