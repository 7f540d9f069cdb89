"""The passes that make a decoder fast: its norms, its rotary embedding, its cache and its head."""

import functools

import numpy as np
import onnx
import onnx_ir as ir
import pytest
from decoder_graphs import cached, head, rotary
from helpers import assert_close, check_pass, check_untouched, feeds, ops, parse, run
from ort_optimizer import as_onnxruntime_runs_it

from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph.analysis.flops import count_macs
from export_model.graph.builder import make_names_unique
from export_model.graph.decoder import updates_in_place
from export_model.passes.cleanup.merge_projections import MergeProjections
from export_model.passes.lowering.last_logits import KeepLastLogits
from export_model.passes.lowering.rms_norm import FuseRmsNorm
from export_model.passes.lowering.rotary import FuseRotary
from export_model.precision.calibration import run_observer
from export_model.targets.cpu.attention.cached_attention import (
    FuseCachedAttention,
    causal_attentions,
)
from export_model.targets.cpu.attention.packed_attention import PackAttention

F = np.float32


def rms_norm(square="Pow(x, two)", divide="r = Reciprocal(d) n = Mul(x, r)", last="Mul(g, n)", **w):
    text = f"""(float[b,s,16] x) => (float[b,s,16] y) {{
        p = {square}  m = ReduceMean(p, axes)  a = Add(m, e)  d = Sqrt(a)  {divide}  y = {last} }}"""
    return parse(text, **{"two": F(2), "axes": [-1], "e": F(0.1), "g": (16,), "h": (16,)} | w)


@pytest.mark.parametrize(
    "variant",
    [
        {},
        {"square": "Mul(x, x)", "divide": "n = Div(x, d)"},
        {"divide": "n = Div(x, d) k = Mul(n, h)", "last": "Mul(k, g)"},
        {"last": "Relu(n)"},
    ],
)
def test_an_rms_norm_becomes_one_kernel(tmp_path, variant):
    model = rms_norm(**variant)
    check_pass(FuseRmsNorm, model)
    fused = as_onnxruntime_runs_it(model, tmp_path)
    assert fused.keys() - {"Relu"} == {"SimplifiedLayerNormalization"}


@pytest.mark.parametrize(
    "variant",
    [
        {"axes": [1]},
        {"two": F(4)},
        {"e": np.ones(16, F)},
        {"divide": "r = Div(d, x) n = Mul(x, r)"},
        {"divide": "r = Reciprocal(d) n = Mul(p, r)"},
        {"last": "Add(n, d)"},
        {"divide": "r = Reciprocal(d) n = Mul(x, r) c = Cast<to=10>(n)", "last": "Cast<to=1>(c)"},
    ],
)
def test_what_is_no_plain_rms_norm_is_left(variant):
    check_untouched(FuseRmsNorm, rms_norm(**variant))


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"shape": "b,4,s,16", "angles": "b,1,s,8"},
        {"shape": "b,4,s,16", "angles": "s,8"},
        {"shape": "b,s,1,16", "angles": "1,s,1,8"},
        {"halves": "low, high = Split<axis=-1, num_outputs=2>(x)"},
    ],
)
@pytest.mark.parametrize("sizes", [{"b": 3, "s": 5}, {"b": 1, "s": 1}, {"b": 4, "s": 1}])
def test_a_rotary_embedding_takes_the_models_own_angles(layout, sizes):
    model = rotary(**layout)
    check_pass(FuseRotary, model, **sizes)
    assert ops(model).count("RotaryEmbedding") == 1 and "Neg" not in ops(model)


def test_other_rotations_are_left():
    check_untouched(FuseRotary, rotary(second="g"), "different angles")
    check_untouched(FuseRotary, rotary(k=(16,)), "different angles")
    check_untouched(FuseRotary, rotary(angles="b,s,4,8"), "one row for each token")
    check_untouched(FuseRotary, rotary(joined="low, n"))
    check_untouched(FuseRotary, rotary(half=[4]))


def step(model, b, s, p, ahead=0):
    """Inputs with a causal mask that has holes, and a row that allows nothing."""
    inputs = feeds(model, b=b, s=s, p=p, t=p + s)
    allowed = (inputs["m"] > 0) & (np.arange(p + s) <= np.arange(p, p + s)[:, None] + ahead)
    allowed[-1, :, -1, 0], allowed[0, :, 0] = True, b == 1 and np.arange(p + s) <= p
    return inputs | {
        "m": allowed if inputs["m"].dtype == bool else np.where(allowed, inputs["m"], F("-inf"))
    }


def fusing(model, ahead=0):
    samples = [step(model, 2, 6, 3, ahead)]
    algorithms = causal_attentions(model, lambda observer: run_observer(model, observer, samples))
    return functools.partial(FuseCachedAttention, algorithms)


@pytest.mark.parametrize("mask", ["bool[b,1,s,t]", "float[b,4,s,t]"])
@pytest.mark.parametrize("sizes", [(1, 5, 0), (3, 5, 0), (3, 1, 7), (2, 4, 7), (1, 1, 0)])
def test_attention_updates_its_cache_under_the_models_own_mask(mask, sizes):
    model = cached(mask=mask)
    check_pass(fusing(model), model, inputs=step(model, *sizes))
    assert ops(model).count("GroupQueryAttention") == 1 and "WholeAttention" not in ops(model)
    assert not updates_in_place(model)  # no attention_mask tells it the length of the past


def sharing(scale=0.5):
    model = cached(
        extra="first = export_model.WholeAttention<scale=0.3>(q, tk, tv, m)", scale=scale
    )
    first, second = (x for x in model.graph if x.op_type == "WholeAttention")
    first.outputs[0].type, first.outputs[0].shape = second.outputs[0].type, second.outputs[0].shape
    second.replace_input_with(0, first.outputs[0])
    return model


@pytest.mark.parametrize("sizes", [(3, 5, 0), (3, 1, 7), (2, 4, 7), (1, 1, 0)])
def test_a_layer_that_shares_a_cache_reads_the_kernels_present(sizes):
    model = sharing()
    check_pass(fusing(model), model, inputs=step(model, *sizes))
    first, shared = (x for x in model.graph.all_nodes() if x.op_type == "GroupQueryAttention")
    assert list(shared.inputs[3:5]) == list(first.outputs[1:])
    assert "Concat" not in {x.op_type for x in first.inputs[3].consumers()}


def test_a_sharing_layer_that_the_kernel_cannot_take_keeps_its_own_copy():
    model = sharing(scale=-1.0)
    check_pass(fusing(model), model, inputs=step(model, 2, 1, 7))
    assert [x.op_type for x in model.graph.all_nodes()].count("GroupQueryAttention") == 1


def test_a_cache_that_the_kernel_would_get_wrong_is_left():
    check_untouched(fusing(cached(), ahead=1), cached(), "later tokens")
    check_untouched(FuseCachedAttention, cached(), "later tokens")
    check_untouched(fusing(cached(12)), cached(12), "multiple of 8")
    check_untouched(fusing(cached(scale=-1.0)), cached(scale=-1.0), "positive scale")
    for model in (cached(repeats="in turn"), cached(extra='z = Neg("present.k")')):
        check_untouched(fusing(model), model)


def test_a_finite_fill_lets_padding_see_later_tokens_so_its_cache_is_left():
    model = cached(mask="float[b,1,s,t]")
    sample = step(model, 2, 6, 0)
    sample["m"] = sample["m"].clip(np.finfo(F).min)
    algorithms = causal_attentions(model, lambda observer: run_observer(model, observer, [sample]))
    check_untouched(functools.partial(FuseCachedAttention, algorithms), model, "later tokens")


def attending(size=16, rows="r", parts="q, k, v"):
    text = f"""(float[b,s,{4 * size}] x, float[b,1,p,{size}] pk, float[b,1,p,{size}] pv, int32[b] ends,
        int32 total, int32[b] lengths, int64[b,s] r, int64[b,s] other, float[n,{size // 2}] c,
        float[n,{size // 2}] d) => (float[b,s,{2 * size}] y, float[b,1,t,{size}] nk, float[b,1,t,{size}] nv) {{
        {parts} = Split<axis=-1>(x, widths)
        rq = com.microsoft.RotaryEmbedding(q, r, c, d)  rk = com.microsoft.RotaryEmbedding(k, {rows}, c, d)
        y, nk, nv = com.microsoft.GroupQueryAttention<num_heads=2, kv_num_heads=1>(
            rq, rk, v, pk, pv, ends, total, , , , , , , , , , lengths) }}"""
    return parse(text, widths=[2 * size, size, size])


@pytest.mark.parametrize(("b", "s", "p"), [(3, 5, 0), (2, 1, 9), (2, 3, 4)])
@pytest.mark.parametrize(("parts", "packed"), [("q, k, v", True), ("q, v, k", False)])
def test_the_kernel_takes_over_the_rotation_and_the_split(b, s, p, parts, packed):
    model, rows = attending(parts=parts), np.arange(b * s).reshape(b, s)
    sizes = {"ends": np.full(b, p + s - 1), "total": p + s, "lengths": np.full(b, s)}
    inputs = feeds(model, b=b, s=s, p=p, n=b * s) | {"r": rows, "other": rows}
    check_pass(
        PackAttention, model, inputs=inputs | {k: np.asarray(x, "i4") for k, x in sizes.items()}
    )
    assert "RotaryEmbedding" not in ops(model) and ("Split" not in ops(model)) == packed


def test_a_rotation_that_the_kernel_cannot_do_stays_before_it():
    check_untouched(PackAttention, attending(size=8))
    check_untouched(PackAttention, attending(rows="other"))


def projecting(cache="past_key_values.0", third="wv"):
    text = f"""(float[b,s,8] x, float[b] "{cache}") => (float[b,s,12] logits, float[b,s,4] k,
        float[b,s,4] v, float[b] "present.0") {{ "present.0" = Neg("{cache}")
        p = MatMul(x, wq)  logits = Add(bq, p)  k = MatMul(x, wk)  v = MatMul(x, {third}) }}"""
    model = parse(text, wq=(8, 12), bq=(12,), wk=(8, 4), wv=(8, 4))
    make_names_unique(model)
    return model


def test_a_decoders_three_projections_become_one():
    check_pass(MergeProjections, projecting(), "Neg Concat MatMul Add Split")
    check_untouched(MergeProjections, projecting(cache="other"))
    check_untouched(MergeProjections, projecting(third="wk"))


def test_only_the_last_token_of_each_text_is_scored_unless_all_are_asked_for():
    model = head()
    mask = np.array([[1, 1, 1, 1, 1, 1], [0, 0, 0, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
    inputs = feeds(model, b=3, s=4) | {"attention_mask": mask}
    expected, _ = run(model, inputs)
    assert KeepLastLogits()(model).modified and not KeepLastLogits()(model).modified
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    last, _, nothing = run(in_standard_ops(model), inputs)
    assert_close(last[:, 0], expected[[0, 1, 2], [3, 3, 1]])
    assert nothing.shape == (3, 0, 20)
    same, _, every = run(model, inputs | {"all_positions": np.array(True)})
    assert_close(every, expected)
    assert_close(same, last)
    assert count_macs(model, {name: x.shape for name, x in inputs.items()}).total == 3 * 8 * 20


def test_a_head_that_mixes_tokens_or_is_read_elsewhere_is_left():
    check_untouched(KeepLastLogits, head("p = MatMul(h, w)  logits = CumSum(p, one)"))
    check_untouched(KeepLastLogits, head("p = MatMul(h, w)  logits = Softmax<axis=1>(p)"))
    check_untouched(KeepLastLogits, head(more=", float[b,s,20] p"))
