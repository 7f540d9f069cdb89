"""Near ties in fp32: PyTorch follows the graph's choice only where rounding could make it."""

import shutil

import diffusers
import pytest
import tiny
import torch
from helpers import Function, export_json, exported, snr

import export_model
from export_model.exporters.near_ties import FollowTies
from export_model.graph.builder import Builder, begin_edit
from export_model.validation.near_ties import FOLLOWED
from export_model.workflow import steps

CALLS = {
    "argmin": (lambda x: x.argmin(1), [[1.0, 1.0, 3.0]], [[0.0, -1.0, 0.0]]),
    "max": (lambda x: torch.max(x, dim=0).indices, [[2.0], [2.0]], [[0.0], [1.0]]),
    "round": (torch.round, [[2.5, 1.0]], [[1.0, 0.0]]),
    "ceil": (torch.Tensor.ceil, [[2.0, 1.5]], [[1.0, 0.0]]),
    "long": (lambda x: x.to(torch.int64), [[2.0, 1.5]], [[-1.0, 0.0]]),
    "greater": (lambda x: x > 0.5, [[0.5, 1.0]], [[1.0, 0.0]]),
}


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize(("gap", "is_followed"), [(1e-5, True), (1e-2, False)])
def test_a_choice_is_followed_only_in_a_near_tie(name, gap, is_followed):
    function, tie, direction = CALLS[name]
    ours, theirs = (torch.tensor(tie) + x * torch.tensor(direction) for x in (-gap, gap))
    own, other = function(ours), function(theirs)
    assert not torch.equal(own, other)
    with FollowTies([other]) as ties:
        result = function(ours)
    assert torch.equal(result, other if is_followed else own)
    assert ties.changed == is_followed


EXACT_TIES = {
    "half up": (torch.round, lambda x: (x + 0.5).floor(), [0.5, 1.2]),
    "or equal": (lambda x: x > 0.5, lambda x: x >= 0.5, [0.5, 1.2]),
    "last index": (lambda x: x.argmax(1), lambda x: 1 - x.flip(1).argmax(1), [[1.0, 1], [2, 1]]),
}


@pytest.mark.parametrize("name", EXACT_TIES)
def test_another_rule_for_an_exact_tie_is_not_followed(name):
    function, other_rule, values = EXACT_TIES[name]
    x = torch.tensor(values)
    with FollowTies([other_rule(x), x]):
        result = function(x)
    assert torch.equal(result, function(x)) and not torch.equal(result, other_rule(x))
    rounded_otherwise = x + 1e-6 * torch.arange(1, 3)
    with FollowTies([function(rounded_otherwise), rounded_otherwise]):
        result = function(x)
    assert torch.equal(result, other_rule(x))


def test_unlikely_classes_are_not_tied_with_each_other():
    probabilities = torch.tensor([[15.0, 4, 3, 2, 1, 0, -5, -9]]).softmax(1)
    for other in ([0, 7, 6], [0, 2, 1]):
        with FollowTies([torch.tensor([other])]):
            result = probabilities.topk(3).indices
        assert result.tolist() == [[0, 1, 2]]


def test_equal_scores_take_the_graphs_order():
    scores = torch.tensor([1.0, 1.0, 0.5, 0.0])
    own = scores.topk(3).indices
    for other, is_followed in [(own[[1, 0, 2]], True), (own[[0, 2, 1]], False)]:
        with FollowTies([other]):
            result = scores.topk(3).indices
        assert torch.equal(result, other if is_followed else own)


def test_a_sort_of_equal_scores_passes(tmp_path):
    def rank(self, x):
        scores = self.layer(x)[:, 0].relu()
        return scores.argsort(0, True), torch.sort(scores).indices

    model, x = Function(rank, layer=torch.nn.Linear(4, 1, bias=False)), torch.randn(100, 4)
    descending, ascending = exported(model, (x,), tmp_path)(x)
    scores = model.layer(x)[:, 0].relu()
    assert descending.tolist() == scores.argsort(descending=True, stable=True).tolist()
    assert ascending.tolist() == scores.argsort(stable=True).tolist()


@pytest.mark.parametrize("dtype", [torch.float32, torch.int64])
def test_a_sort_of_an_input_with_equal_values_passes(tmp_path, dtype):
    x = torch.randint(5, (100, 2)).to(dtype)
    order = exported(lambda x: x.argsort(0), (x,), tmp_path)(x)
    assert order.tolist() == x.argsort(dim=0, stable=True).tolist()


def test_many_changes_are_no_accident():
    x = torch.zeros(100).index_fill(0, torch.tensor(0), 1)
    with FollowTies([torch.ones(100, dtype=torch.bool)]):
        result = x > 0
    assert result.sum() == 1


def favour_code(monkeypatch, code, by):
    """Stand in for a runtime that rounds one code's distances otherwise."""
    save = steps._save

    def nudged(build, model):
        begin_edit(model)
        for node in [node for node in model.graph if node.op_type == "ArgMin"]:
            factors = 1 - by * torch.eye(node.inputs[0].shape[1])[code]
            node.replace_input_with(0, Builder(node).Mul(node.inputs[0], factors.numpy()))
        save(build, model)

    monkeypatch.setattr(steps, "_save", nudged)


def quantizer():
    """Its first two codes differ only on an axis on which the inputs are 0, so they always tie."""
    codes = torch.randn(8, 4)
    codes[1] = codes[0] * torch.tensor([1, 1, 1, -1])
    x = torch.cat([codes[:1], codes[2:]]).repeat(2, 1) + 0.05 * torch.randn(14, 4)
    layer = torch.nn.Linear(4, 4, bias=False)
    layer.weight.data = torch.diag(torch.tensor([1.01, 0.99, 1.02, 0]))

    def nearest(self, x):
        return self.codes[torch.cdist(self.layer(x), self.codes).argmin(1)]

    return Function(nearest, layer=layer, codes=torch.nn.Parameter(codes)), x


def test_a_near_tie_between_codes_may_go_either_way(tmp_path, monkeypatch):
    model, x = quantizer()
    favour_code(monkeypatch, 1, 1e-6)
    call = exported(model, (x,), tmp_path)
    assert snr(call(x), model(x).detach()) < 40
    assert call.report.passed and any("up to rounding" in note for note in call.report.notes)


@pytest.mark.slow
def test_another_code_fails_if_it_is_not_tied(tmp_path, monkeypatch):
    model, x = quantizer()
    model.codes.data[1, 3] *= 1.05
    favour_code(monkeypatch, 1, 0.2)
    with pytest.raises(export_model.ValidationError):
        export_model.export(model, (x,), tmp_path)


@pytest.mark.slow
def test_a_file_with_a_codebook_passes_only_in_a_near_tie(tmp_path, monkeypatch):
    model, x = quantizer()
    export_model.export(model, (x,), tmp_path / "in")
    file, samples = shutil.copy(tmp_path / "in" / "model.onnx", tmp_path), [(x.numpy(),)]
    favour_code(monkeypatch, 1, 1e-6)
    report = export_model.optimize(file, tmp_path / "out", samples=samples)
    assert FOLLOWED in report.notes and export_model.validate(tmp_path / "out").passed
    favour_code(monkeypatch, 1, 0.2)
    with pytest.raises(export_model.ValidationError):
        export_model.optimize(file, tmp_path / "wrong", samples=samples)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_a_pipeline_with_a_codebook_passes_despite_near_ties(tmp_path):
    small = {"block_out_channels": (8,), "layers_per_block": 1, "norm_num_groups": 4}
    blocks = {"down_block_types": ("DownBlock2D",), "up_block_types": ("UpBlock2D",)}
    unet = diffusers.UNet2DModel(sample_size=48, add_attention=False, **small, **blocks)
    vae = diffusers.VQModel(num_vq_embeddings=256, **small)
    vae.post_quant_conv.weight.data *= 256  # untrained codes are tiny, and so often tie
    scheduler = diffusers.DDIMScheduler()
    source = tiny.saved(diffusers.LDMPipeline(vae, unet, scheduler), tmp_path / "model")
    report = export_json("diffusers-pipeline", "--model", source, "-o", tmp_path / "out")
    assert report["validation"]["passed"] and FOLLOWED in report["notes"]
