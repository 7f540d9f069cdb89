"""Which steps of a generated text the end-to-end check compares."""

import torch

from export_model.models.transformers.parity import ParityCheck
from export_model.models.transformers.pipeline_calls import PipelineCall


def test_the_padding_after_a_text_has_ended_is_not_compared():
    """The prompts hold an end token too, as a chat's earlier turns do."""
    ids = [[[2, 2], [5, 2]], [[7], [8]], [[2], [9]], [[0], [9]]]
    inputs = [{"input_ids": torch.tensor(step)} for step in ids]
    outputs = [{"logits": torch.tensor([[step], [10.0 + step]])} for step in range(4)]
    call = PipelineCall("text-generation", 64, "", "")
    check = ParityCheck(call, inputs, outputs, None, "", end_ids=[2])
    assert check.logits(outputs)["generated text"].ravel().tolist() == [0, 10, 1, 11, 12, 13]


def test_steps_of_different_batch_sizes_are_all_compared():
    """Whisper detects the language on one row, and then searches with five beams."""
    outputs = [{"logits": torch.ones(rows, 3)} for rows in (1, 5)]
    call = PipelineCall("automatic-speech-recognition", 64, "", "")
    check = ParityCheck(call, [{}, {}], outputs, None, "")
    assert check.logits(outputs)["generated text"].shape == (6, 3)
