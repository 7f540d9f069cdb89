"""`generate`'s options for speech. tests/models/test_pretrained.py runs them on Whisper itself."""

from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import transformers as tf
from helpers import assert_refused, cli

from export_model.errors import InputError
from export_model.inference.transformers import speech
from export_model.inference.transformers.generation import TextGenerator

MULTILINGUAL = {
    "is_multilingual": True,
    "lang_to_id": {"<|en|>": 5, "<|fr|>": 6},
    "task_to_id": {"transcribe": 7, "translate": 8},
}
ENGLISH_ONLY = {"is_multilingual": False, "no_timestamps_token_id": 9}


def model_with(config):
    """With None, it is a CTC model."""
    generation_config = None if config is None else tf.GenerationConfig(**config)
    return SimpleNamespace(
        generation_config=generation_config, can_generate=lambda: config is not None
    )


@pytest.mark.parametrize("language", ["fr", "FR", "French", " french "])
def test_a_language_is_given_by_its_code_or_its_name(language):
    arguments = speech.prompt_arguments(model_with(MULTILINGUAL), language, True)
    assert arguments == {"language": "<|fr|>", "task": "translate"}


@pytest.mark.parametrize(
    ("config", "options", "phrase"),
    [
        (ENGLISH_ONLY, {"language": "fr"}, "--language .* English-only"),
        (ENGLISH_ONLY, {"translate": True}, "--translate .* English-only"),
        (MULTILINGUAL, {"language": "frensh"}, "Did you mean 'french'"),
        (MULTILINGUAL, {"language": "de"}, "Choose from: en, fr"),
        (MULTILINGUAL, {"language": ""}, "Unknown language"),
        ({}, {"language": "fr"}, "has no lang_to_id"),
        ({}, {"translate": True}, "has no task_to_id"),
        ({}, {"timestamps": True}, "has no no_timestamps_token_id"),
        (None, {"language": "fr"}, "--language .* no decoder"),
        (None, {"timestamps": True}, "--timestamps .* no decoder"),
        (None, {"beams": 2}, "--beams .* one pass"),
    ],
)
def test_an_option_that_the_model_would_ignore_is_refused(config, options, phrase):
    extractor = SimpleNamespace(sampling_rate=16000)
    pipeline = SimpleNamespace(model=model_with(config), feature_extractor=extractor)
    with pytest.raises(InputError, match=phrase):
        TextGenerator(pipeline, len, 0, None, **options).transcribe(np.zeros(800), 16000)


def test_segments_show_hours_and_an_open_one_ends_with_the_audio():
    chunks = [((0.0, 59.9996), " One."), ((60.0, 60.0), ""), ((3599.5, None), " Two")]
    segments = speech.segments_of([{"timestamp": x, "text": y} for x, y in chunks], 3661.25)
    assert list(map(str, segments)) == [
        "[00:00:00.000 --> 00:01:00.000] One.",
        "[00:59:59.500 --> 01:01:01.250] Two",
    ]


@pytest.mark.parametrize("flag", ["--language=fr", "--translate", "--timestamps"])
def test_a_model_that_takes_no_audio_refuses_them(flag):
    stored = Path(__file__).parents[2] / "released" / "format-1"
    result = cli("generate", stored / "decoder-int4", "--prompt=Hi", flag)
    assert_refused(result, f"{flag.partition('=')[0]} does not apply")
