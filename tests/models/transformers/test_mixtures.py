"""Language models with experts. The oracle is transformers' own `generate`, in PyTorch."""

import mixtures
import onnxruntime_genai as genai
import pytest
import quantized_checkpoints as quantized
import torch
import transformers
from helpers import export_json, op_counts

import export_model
from export_model.models.bundle import ReferenceRun
from export_model.options import Options
from export_model.report.notes import collecting_notes
from export_model.workflow.parity import _compare_runs
from export_model.workflow.recipe import Recipe

PROMPTS = ["Why?", "A longer prompt, past any window.", "One more one"]
CPU = ("--optimize-for", "cpu")
SLOW, REPEAT = pytest.mark.slow, [pytest.mark.slow, pytest.mark.exhaustive]


def export(model, folder, *options):
    source = mixtures.saved(model, folder / "model")
    return export_json("transformers", "--model", source, "-o", folder / "out", *options)


def batch(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "model", padding_side="left")
    return tokenizer(PROMPTS, padding=True, return_tensors="pt")


@pytest.mark.parametrize(
    ("name", "target"),
    [
        pytest.param("deepseek_v3", (), marks=SLOW),
        *(pytest.param(x, (), marks=REPEAT) for x in ("gpt_oss", "granite_moe")),
        *(pytest.param(x, CPU, marks=REPEAT) for x in ("mixtral", "qwen3_moe", "gpt_oss")),
    ],
)
def test_greedy_and_beam_search_give_pytorchs_tokens(name, target, tmp_path):
    model = mixtures.build(name)
    export(model, tmp_path, *target)
    ours = export_model.load_pipeline(tmp_path / "out").model
    for beams in (1, 3):
        settings = {"max_new_tokens": 14, "min_new_tokens": 14, "num_beams": beams}
        settings |= {"output_logits": True, "return_dict_in_generate": True}
        actual, expected = (x.generate(**batch(tmp_path), **settings) for x in (ours, model))
        assert actual.sequences.tolist() == expected.sequences.tolist()
        torch.testing.assert_close(actual.logits, expected.logits, atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_onnxruntime_genai_writes_pytorchs_text(tmp_path):
    model = mixtures.build("qwen3_moe", num_hidden_layers=1)
    export(model, tmp_path, *CPU)
    runtime = genai.Model(str(tmp_path / "out"))
    settings = genai.GeneratorParams(runtime)
    settings.set_search_options(max_length=20, min_length=20)
    generator, prompt = genai.Generator(runtime, settings), [40, 77, 105]
    generator.append_tokens(prompt)
    while not generator.is_done():
        generator.generate_next_token()
    expected = model.generate(torch.tensor([prompt]), max_length=20, min_length=20)
    assert generator.get_sequence(0).tolist() == expected[0].tolist()


@pytest.mark.slow
@pytest.mark.exhaustive
def test_experts_with_4_bits_in_their_checkpoint_keep_them(tmp_path):
    model, tensors = quantized.mixture("gptq-act-order")
    source = quantized.save(model, quantized.packed("gptq-act-order")[0], tensors, tmp_path / "in")
    report = export_json("transformers", "--model", source, "-o", tmp_path / "out", "--int4")
    assert report["precision"]["kept_matrices"] == 9 and not report["after"]["uncounted"]


def with_tied_router():
    """As when a dense model has just been copied into experts, which then differ a little.

    Its config still asks for what the training loss needs.
    """
    model = mixtures.build("mixtral", num_hidden_layers=1, output_router_logits=True)
    model.model.layers[0].mlp.gate.weight.data[:] = 0
    for weight in model.model.layers[0].mlp.experts.parameters():
        weight.data[:] = weight[0] + weight / 300
    return model


@SLOW
def test_routers_with_exact_ties_pass_in_fp32(tmp_path):
    report = export(with_tied_router(), tmp_path)
    assert report["validation"]["passed"]
    assert sum("equal up to rounding" in note for note in report["notes"]) == 2


@pytest.mark.parametrize(
    ("ties", "error", "passes"), [(0.003, 0.003, True), (0.003, 0.01, False), (1, 0.1, False)]
)
def test_ties_excuse_only_a_small_error_of_their_own_size(ties, error, passes):
    logits, noise = torch.randn(2, 8, 50).numpy()
    expected, flipped, actual = ({"text": logits + x * noise} for x in (0, ties, error))
    criteria = Recipe.from_options(Options()).criteria
    with collecting_notes() as notes:
        (result,) = _compare_runs(actual, ReferenceRun("a", expected, True, flipped), criteria)
    assert (result.passed, bool(notes)) == (passes, passes)


@pytest.mark.parametrize(
    ("options", "op"),
    [
        pytest.param(("--int4", *CPU), "MatMulNBits", marks=SLOW),
        pytest.param(("--int8", *CPU), "MatMulNBits", marks=REPEAT),
        pytest.param(("--int8",), "MatMulInteger", marks=REPEAT),
    ],
)
def test_experts_are_quantized_and_their_router_is_not(options, op, tmp_path):
    sizes = {"hidden_size": 256, "moe_intermediate_size": 256, "num_hidden_layers": 1}
    model = mixtures.build("qwen3_moe", **sizes, initializer_range=0.04)
    report = export(model, tmp_path, *options, "--processor", "avx2")
    forms = [(x["module"].rpartition(".")[2], x["form"]) for x in report["precision"]["layers"]]
    assert [form[:4] for name, form in forms if name == "experts"] == [options[0][2:]] * 2
    assert ("gate", "fp32") in forms and op_counts(tmp_path / "out")[op] >= 16
    ids = torch.randint(4, 260, (4, 32), generator=torch.Generator().manual_seed(0))
    ours = export_model.load_pipeline(tmp_path / "out").model
    actual, expected = (x(ids).logits.detach().log_softmax(-1) for x in (ours, model))
    kl = (expected.exp() * (expected - actual)).sum(-1).mean()
    assert 0 < kl < report["max_kl"]
