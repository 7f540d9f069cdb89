"""One layer of experts behind a router. The oracle is transformers' own code, in PyTorch."""

import mixtures
import numpy as np
import onnx_ir as ir
import pytest
import torch
from helpers import assert_close, export_json, exported, op_counts, run, snr
from transformers.integrations.moe import use_experts_implementation
from transformers.models.gpt_oss.modeling_gpt_oss import GptOssExperts
from transformers.models.mixtral.modeling_mixtral import MixtralExperts

import export_model
from export_model.graph import query as q
from export_model.graph.analysis.experts import has_experts
from export_model.passes.lowering.experts import LowerExperts

COUNT, WIDTH, UNCHOSEN = 8, 32, 5
TOKENS = {"dynamic_shapes": ({0: "tokens"},)}


@use_experts_implementation(has_gate=False, has_post_expert_norm=True)
class UngatedWithNorm(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.num_experts, self.act_fn = COUNT, torch.nn.GELU()
        self.up_proj = torch.nn.Parameter(torch.empty(COUNT, 64, WIDTH))
        self.down_proj = torch.nn.Parameter(torch.empty(COUNT, WIDTH, 64))
        self.gains = torch.nn.Parameter(torch.empty(COUNT, WIDTH))

    def _apply_post_expert_norm(self, rows, experts):
        return torch.nn.functional.rms_norm(rows, [WIDTH]) * self.gains[experts]


class Mixture(torch.nn.Module):
    """Its router never chooses the expert `UNCHOSEN`."""

    def __init__(self, cls=MixtralExperts, width=WIDTH):
        super().__init__()
        torch.manual_seed(0)
        name = "gpt_oss" if cls is GptOssExperts else "mixtral"
        config = mixtures.CONFIGS[name](hidden_size=width, intermediate_size=2 * width)
        config._experts_implementation = "batched_mm" if cls is UngatedWithNorm else "eager"
        self.router, self.experts = torch.nn.Linear(width, COUNT), cls(config)
        for weight in self.experts.parameters():
            torch.nn.init.normal_(weight, std=width**-0.5)
        self.router.bias.data[UNCHOSEN] = -1e3
        self.eval()

    def forward(self, x):
        scores, chosen = self.router(x).topk(2)
        return self.experts(x, chosen, scores.softmax(-1))


def tokens(count, width=WIDTH):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(count))


@pytest.mark.parametrize("cls", [MixtralExperts, GptOssExperts, UngatedWithNorm])
def test_each_kind_of_expert_runs_only_on_its_own_tokens(cls, tmp_path):
    model = Mixture(cls)
    call = exported(model, (tokens(6),), tmp_path, **TOKENS)
    report = call.report
    for count in (1, 50):
        assert_close(call(tokens(count)), model(tokens(count)).detach(), 1e-5)
    one_expert = sum(x[0].numel() for x in model.experts.parameters() if x.ndim == 3)
    expected = 6 * (2 * one_expert + WIDTH * COUNT)
    assert report.before.macs["total"] == expected
    assert report.after.macs["total"] == pytest.approx(expected, abs=2 * COUNT)
    graph = ir.load(tmp_path / "model.onnx").graph
    matmuls = [
        node for node in graph if q.made_by(node.inputs[0], "Split") and node.op_type == "MatMul"
    ]
    assert len(matmuls) == 2 * COUNT and all(q.stored(node.inputs[1]) for node in matmuls)
    assert any(f"Each of the {COUNT} experts also ran alone" in note for note in report.notes)


@pytest.mark.parametrize("options", [{}, pytest.param({"int8": True}, marks=pytest.mark.slow)])
def test_a_wrong_expert_fails_though_no_token_chooses_it(options, tmp_path, monkeypatch):
    lower = LowerExperts.rewrite

    def with_wrong_weight(self, node):
        if node.op_type == "ExpertMatMul":
            node.replace_input_with(2 + UNCHOSEN, node.inputs[2])
        return lower(self, node)

    monkeypatch.setattr(LowerExperts, "rewrite", with_wrong_weight)
    with pytest.raises(export_model.ValidationError, match=f"Expert {UNCHOSEN} of experts"):
        export_model.export(Mixture(), (tokens(6),), tmp_path, **TOKENS, **options)


def with_rare_token(gain, output_gain):
    """One neuron of `UNCHOSEN` is tuned to one token, and only that token chooses this expert."""
    model, token = Mixture(width=256), tokens(1, 256)
    with torch.no_grad():
        model.router.weight[UNCHOSEN], model.router.bias[UNCHOSEN] = token[0], -128
        model.experts.gate_up_proj[UNCHOSEN, [3, 515]] = token * gain / 256
        model.experts.down_proj[UNCHOSEN, :, 3] *= output_gain
    return model, token


@pytest.mark.slow
@pytest.mark.parametrize(("scheme", "least_snr"), [("int8", 25), ("int4", 15)])
def test_a_neuron_that_calibration_never_excites_is_quantized_well(scheme, least_snr, tmp_path):
    model, token = with_rare_token(30, 0.01)
    options = {scheme: True, "min_snr": 10 if scheme == "int4" else 25, "processor": "avx2"}
    call = exported(model, (tokens(64, 256),), tmp_path, **TOKENS, **options)
    assert snr(call(token), model(token).detach()) > least_snr
    forms = [x.form[:4] for x in call.report.precision.layers if x.module == "experts"]
    assert forms == [scheme] * 2


@pytest.mark.slow
def test_an_expert_that_overflows_fp16_only_on_its_own_token_is_repaired(tmp_path):
    model, token = with_rare_token(300, 1e-3)
    call = exported(model, (tokens(64, 256),), tmp_path, **TOKENS, fp16=True)
    assert f"Expert {UNCHOSEN} of experts" in call.report.precision.repairs[-1]
    assert snr(call(token), model(token).detach()) > 40


@pytest.mark.slow
def test_an_inaccurate_expert_gets_its_layer_more_bits(tmp_path):
    """Each group has a huge weight for a channel that is always 0, so the others round to 0."""
    model, unused = Mixture(width=256), torch.arange(0, 256, 32)
    x, token = (tokens(count, 256).index_fill(1, unused, 0) for count in (64, 1))
    with torch.no_grad():
        model.router.weight[UNCHOSEN], model.router.bias[UNCHOSEN] = token[0], -128
        model.experts.gate_up_proj[UNCHOSEN, :, ::32] *= 3000
    call = exported(model, (x,), tmp_path, **TOKENS, int4=True, min_snr=10, processor="avx2")
    assert f"Expert {UNCHOSEN} of experts" in call.report.precision.repairs[-1]
    assert snr(call(token), model(token).detach()) > 15


@pytest.mark.slow
def test_the_experts_of_an_onnx_file_are_not_quantized_unchecked(tmp_path):
    export_model.export(Mixture(), (tokens(6),), tmp_path / "fp32", **TOKENS)
    report = export_json("optimize", tmp_path / "fp32/model.onnx", "-o", tmp_path / "out", "--int8")
    router, *experts = report["precision"]["layers"]
    assert "chooses experts" in router["reason"] and "is an expert" in experts[0]["reason"]
    assert [layer["form"] for layer in experts] == ["fp32"] * 2 * COUNT


def tied(gap):
    """For every token, experts 1 and 2 compete for the second place."""
    model = Mixture()
    with torch.no_grad():
        model.router.weight[2] = model.router.weight[1]
        model.router.bias[:3] = torch.tensor([20, 10, 10 + gap])
    return model


def favour_expert_1(monkeypatch, by):
    """Stand in for a runtime that rounds the scores otherwise."""
    run = LowerExperts.run

    def nudged(self, model):
        for node in model.graph if has_experts(model.graph) else ():
            if node.op_type == "Gemm":
                bias = q.constant(node.inputs[2]) + np.eye(COUNT, dtype="f")[1] * by
                node.inputs[2].const_value = ir.tensor(bias, name=node.inputs[2].name)
        return run(self, model)

    monkeypatch.setattr(LowerExperts, "run", nudged)


def test_a_near_tie_may_go_either_way(tmp_path, monkeypatch):
    model = tied(1e-5)
    model.experts.down_proj.data[0] = 0
    favour_expert_1(monkeypatch, 3e-5)
    call = exported(model, (tokens(6),), tmp_path, **TOKENS)
    report = call.report
    assert snr(call(tokens(6)), model(tokens(6)).detach()) < 10
    assert report.passed and any("equal up to rounding" in note for note in report.notes)


@pytest.mark.slow
def test_another_choice_fails_if_the_scores_are_not_tied(tmp_path, monkeypatch):
    model = tied(0.05)
    model.experts.down_proj.data[0] = 0
    favour_expert_1(monkeypatch, 0.1)
    with pytest.raises(export_model.ValidationError):
        export_model.export(model, (tokens(6),), tmp_path, **TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scheme", "op", "least_snr"), [("int8", "MatMulInteger", 30), ("int4", "MatMulNBits", 12)]
)
def test_quantized_experts_are_right_even_if_no_sample_chose_them(scheme, op, least_snr, tmp_path):
    model, x = Mixture(width=256), tokens(64, 256)
    options = {scheme: True, "min_snr": 10 if scheme == "int4" else 25, "processor": "avx2"}
    export_model.export(model, (x,), tmp_path, **TOKENS, **options)
    assert op_counts(tmp_path)[op] == 2 * COUNT
    saved = ir.load(tmp_path / "model.onnx")
    (router,) = (node for node in saved.graph if node.op_type == "Gemm")
    assert q.stored(router.inputs[1]).dtype == q.FLOAT
    model.router.bias.data[UNCHOSEN] = 1e3
    bias = router.inputs[2]
    bias.const_value = ir.tensor(model.router.bias.detach().numpy(), name=bias.name)
    ir.save(saved, tmp_path / "rerouted.onnx")
    (actual,) = run(tmp_path / "rerouted.onnx", {"x": x.numpy()})
    assert snr(actual, model(x).detach()) > least_snr
