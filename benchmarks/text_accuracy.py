"""How close an exported decoder is to PyTorch, on text and questions that no export has seen.

It gives the mean KL divergence on text that people wrote, in five languages, and the share of the
factual questions that PyTorch answers which the export answers too. torch computes the KL, so this
checks the export's own metric. PyTorch's side is kept in build/benchmarks.
"""

from __future__ import annotations

import argparse
import functools
import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import human_texts
import torch
import transformers
from storage import WORK

import export_model

_QUESTIONS: dict[str, list[str]] = json.loads(
    Path(__file__).with_name("questions.json").read_text("utf-8")
)
"""Each question, with the words of which a right answer has one."""
_QUESTIONS_AT_ONCE = 20
_REPLY_TOKENS = 32


class Reference:
    """The PyTorch model in fp32. It is loaded only for a result that is not kept yet."""

    def __init__(self, name: str) -> None:
        self._name = name

    @functools.cached_property
    def _model(self) -> Any:
        return transformers.AutoModelForCausalLM.from_pretrained(self._name, dtype=torch.float32)

    def run(self, function: Callable[..., torch.Tensor], inputs: dict[str, torch.Tensor]) -> Any:
        key = [self._name, function.__name__, _REPLY_TOKENS, *(x.tolist() for x in inputs.values())]
        path = WORK / "text-accuracy" / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:16]}.pt"
        if not path.is_file():
            path.parent.mkdir(parents=True, exist_ok=True)
            torch.save(function(self._model, inputs), path.with_suffix(".part"))
            path.with_suffix(".part").replace(path)
        return torch.load(path)


def log_probabilities(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    return model(**inputs).logits[0].float().log_softmax(-1)


def greedy_replies(model: Any, inputs: dict[str, torch.Tensor]) -> torch.Tensor:
    generated = model.generate(**inputs, do_sample=False, max_new_tokens=_REPLY_TOKENS)
    return generated[:, inputs["input_ids"].shape[1] :].clone()


def compare_texts(pipeline: Any, reference: Reference, tokens: int, limit: float | None) -> None:
    print("| Language | Source | Tokens | KL | Times the limit | Same top token |")
    print("|---|---|---|---|---|---|")
    for (language, source), text in human_texts.texts(WORK).items():
        ids = torch.tensor([pipeline.tokenizer(text, verbose=False)["input_ids"][:tokens]])
        inputs = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        ours = log_probabilities(pipeline.model, inputs)
        theirs = reference.run(log_probabilities, inputs)
        kl = torch.nn.functional.kl_div(ours, theirs, reduction="batchmean", log_target=True)
        same = (ours.argmax(-1) == theirs.argmax(-1)).float().mean()
        times = f"{kl / limit:.2f}" if limit else ""
        print(f"| {language} | {source} | {len(ours)} | {kl:.4f} | {times} | {same:.1%} |")


def is_right(question: str, reply: str) -> bool:
    words = "|".join(map(re.escape, _QUESTIONS[question]))
    return re.search(rf"\b({words})\b", reply, re.IGNORECASE) is not None


def compare_answers(pipeline: Any, reference: Reference) -> None:
    tokenizer = pipeline.tokenizer
    tokenizer.padding_side, tokenizer.pad_token = "left", tokenizer.pad_token or tokenizer.eos_token
    questions, answered, lost, gained = list(_QUESTIONS), 0, [], 0
    for start in range(0, len(questions), _QUESTIONS_AT_ONCE):
        batch = questions[start : start + _QUESTIONS_AT_ONCE]
        chats = [[{"role": "user", "content": question}] for question in batch]
        inputs = tokenizer.apply_chat_template(
            chats, add_generation_prompt=True, padding=True, return_dict=True, return_tensors="pt"
        )
        ours, theirs = (
            tokenizer.batch_decode(ids, skip_special_tokens=True)
            for ids in (
                greedy_replies(pipeline.model, inputs),
                reference.run(greedy_replies, inputs),
            )
        )
        for question, our_reply, their_reply in zip(batch, ours, theirs, strict=True):
            if not is_right(question, their_reply):
                gained += is_right(question, our_reply)
                continue
            answered += 1
            if not is_right(question, our_reply):
                lost.append(f"- {question} {our_reply!r}")
    kept = answered - len(lost)
    print(
        f"\nPyTorch answers {answered} of {len(questions)} questions. The export answers {kept} of "
        f"those ({kept / max(answered, 1):.1%}), and {gained} of the others.",
        *lost,
        sep="\n",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path, help="the folder of an exported decoder")
    parser.add_argument("--model", help="its checkpoint, if the report's name does not find that")
    parser.add_argument("--tokens", type=int, default=512, help="the length of each text")
    parser.add_argument("--only", choices=["texts", "questions"])
    arguments = parser.parse_args()
    report = json.loads((arguments.export / "report.json").read_text("utf-8"))
    pipeline = export_model.load_pipeline(arguments.export)
    reference = Reference(arguments.model or report["source"]["name"])
    with torch.no_grad():
        if arguments.only != "questions":
            compare_texts(pipeline, reference, arguments.tokens, report["max_kl"])
        if arguments.only != "texts" and pipeline.tokenizer.chat_template:
            compare_answers(pipeline, reference)
        elif arguments.only != "texts":
            print("\nThe model has no chat template, so it is asked no questions.")


if __name__ == "__main__":
    main()
