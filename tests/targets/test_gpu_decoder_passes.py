"""A decoder's passes for CUDA and WebGPU. The oracle is the graph before the pass, on the CPU."""

import json

import numpy as np
import onnx
import onnx_ir as ir
import onnxruntime as ort
import pytest
from decoder_graphs import cached, head, rotary
from helpers import assert_close, check_pass, check_untouched, feeds, ops, parse, run, snr

from export_model.data.cases import Case
from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph import query as q
from export_model.graph.builder import Builder, make_names_unique
from export_model.graph.decoder import updates_in_place
from export_model.passes.base import run_passes
from export_model.passes.lowering.fused_ops import ExpandFusedOps
from export_model.passes.lowering.half_cache import KeepCacheInFp16
from export_model.passes.lowering.last_logits import KeepLastLogits
from export_model.passes.lowering.rotary import FuseRotary
from export_model.passes.lowering.skip_rms_norm import FuseSkipRmsNorm
from export_model.precision.mixed.conversion import ConvertFloats
from export_model.precision.mixed.emulation import EmulateFp16
from export_model.precision.mixed.float_type import FP16
from export_model.precision.plan import PrecisionPlan
from export_model.providers import cache_buffers, device_tensors, sessions
from export_model.providers.fit import predict_for
from export_model.providers.lookup import provider_named, why_left_to_the_cpu
from export_model.shapes.arrays import Sample
from export_model.targets.cuda.cached_attention import FuseCudaCache
from export_model.targets.lookup import target_named
from export_model.targets.webgpu.attention import FuseWebGpuCache
from export_model.validation.checks import ProvidersToCheck, run_checks
from export_model.validation.criteria import Criteria
from export_model.validation.runs import IN_PLACE
from export_model.workflow.diagnosis import diagnose_saved

F, H = np.float32, np.float16
CUDA, WEBGPU = provider_named("cuda"), provider_named("webgpu")
STEPS = [(1, 5, 0), (3, 5, 0), (3, 1, 7), (2, 4, 7), (1, 4, 7), (1, 1, 0)]
"""The batch, the new tokens and the past."""


def in_fp16(model, io=True):
    ConvertFloats(FP16, PrecisionPlan(), io)(model)
    return model


def step(model, b, s, p, mask="causal"):
    """A padded mask has a row that allows nothing. An open one lets a token see later ones."""
    inputs = feeds(model, b=b, s=s, p=p, t=p + s)
    allowed = np.arange(p + s) <= np.arange(p, p + s)[:, None] + (mask == "open") * s
    allowed = np.broadcast_to(allowed, inputs["m"].shape).copy()
    if mask == "padded":
        allowed[0, :, :, : p + 1] = False
        allowed[1:, :, :, : p * 3 // 4] = False
    is_bool = inputs["m"].dtype == bool
    return inputs | {"m": allowed if is_bool else np.where(allowed, inputs["m"], -np.inf)}


@pytest.mark.parametrize("sizes", STEPS)
@pytest.mark.parametrize("mask", ["causal", "padded", "open"])
def test_cudas_branches_hold_for_any_mask(sizes, mask):
    model = in_fp16(cached())
    check_pass(FuseCudaCache, model, inputs=step(model, *sizes, mask), tolerance=2e-3)
    assert ops(model).count("GroupQueryAttention") == 2


@pytest.mark.parametrize("sizes", STEPS[1:4])
@pytest.mark.parametrize("kind", ["bool[b,1,s,t]", "float[b,4,s,t]"])
def test_webgpus_branches_hold_for_any_mask(sizes, kind):
    model = cached(mask=kind)
    check_pass(FuseWebGpuCache, model, inputs=step(model, *sizes, "padded"))
    assert ops(model).count("GroupQueryAttention") == 1


@pytest.mark.parametrize(
    ("sizes", "mask", "inputs"),
    [
        ((3, 5, 0), "causal", 7),
        ((1, 4, 7), "causal", 7),
        ((3, 1, 7), "causal", 7),
        ((3, 1, 7), "padded", 8),
        ((3, 5, 0), "padded", None),
        ((2, 4, 7), "causal", None),
    ],
)
def test_cuda_passes_no_bias_unless_the_mask_needs_one(tmp_path, sizes, mask, inputs):
    model, options = in_fp16(cached()), ort.SessionOptions()
    FuseCudaCache()(model)
    options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / "profile")
    session = sessions.open_session(in_standard_ops(model), options=options, as_written=True)
    session.run(None, step(model, *sizes, mask))
    session.end_profiling()
    events = json.loads(next(tmp_path.iterdir()).read_text())
    ran = [x["args"] for x in events if x["args"].get("op_name") == "GroupQueryAttention"]
    assert [len(x["input_type_shape"]) for x in ran] == ([inputs] if inputs else [])


def test_a_cache_that_a_gpus_kernel_cannot_take_is_left():
    check_untouched(FuseCudaCache, cached(), "only in fp16")
    check_untouched(FuseCudaCache, in_fp16(cached(264)), "at most 256")
    check_untouched(FuseWebGpuCache, cached(12), "multiple of 8")
    model = cached()
    model.opset_imports[""] = 23
    check_untouched(FuseWebGpuCache, model, "no If")


def test_a_cache_that_is_fp32_outside_is_fused_but_copied():
    model = in_fp16(as_decoder(cached()), io=False)
    check_pass(FuseCudaCache, model, inputs=decoder_step(model, 2, 1, 5), tolerance=2e-3)
    assert not updates_in_place(model)


def as_decoder(model):
    """With the names that a decoder is known by, and the inputs that tell the length of its past."""
    ids = ir.val("input_ids", q.INT64, ["b", "s"])
    model.graph.inputs.insert(0, ids)
    model.graph.inputs.append(ir.val("attention_mask", q.INT64, ["b", "p + s"]))
    model.graph.outputs[0].name = "logits"
    return model


def decoder_step(model, b, s, p, mask="padded"):
    ones = {"input_ids": np.ones((b, s), int), "attention_mask": np.ones((b, p + s), int)}
    return step(model, b, s, p, mask) | ones


def finished(model, target):
    run_passes(model, target_named(target).passes({}))
    return model


@pytest.mark.parametrize("sizes", STEPS[1:5])
@pytest.mark.parametrize("mask", ["causal", "padded"])
def test_every_branch_appends_to_a_shared_buffer(sizes, mask):
    model = in_fp16(as_decoder(cached()))
    inputs, total = decoder_step(model, *sizes, mask), sizes[1] + sizes[2]
    expected = run(in_standard_ops(model), inputs)
    assert updates_in_place(finished(model, "cuda"))
    session = sessions.open_session(model)
    binding, buffers = session.io_binding(), []
    binding.bind_output("logits")
    for name, array in inputs.items():
        if name.startswith("past"):
            array = np.pad(array, [(0, 0), (0, 0), (0, 20 - sizes[2]), (0, 0)], constant_values=9)
            buffers.append(value := ort.OrtValue.ortvalue_from_numpy(array))
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(name.replace("past_key_values", "present"), value)
        else:
            binding.bind_cpu_input(name, array)
    session.run_with_iobinding(binding)
    assert_close(binding.copy_outputs_to_cpu()[0], expected[0], 2e-3)
    for buffer, present in zip(buffers, expected[1:], strict=True):
        np.testing.assert_array_equal(buffer.numpy()[:, :, :total], present)


def test_providers_know_the_fused_graphs():
    for_cuda = finished(in_fp16(as_decoder(cached())), "cuda")
    for_webgpu = finished(as_decoder(cached()), "webgpu")
    for model, provider in ((for_cuda, CUDA), (for_webgpu, WEBGPU)):
        left = {each.op for each in predict_for(model, provider).fallbacks}
        assert not left & {"If", "GroupQueryAttention"}
    assert "GroupQueryAttention is known to be wrong" in WEBGPU.known_fault(for_cuda)
    assert WEBGPU.known_fault(for_webgpu) is why_left_to_the_cpu(WEBGPU, for_webgpu) is None
    assert "no fp32 kernel" in why_left_to_the_cpu(CUDA, for_webgpu)
    assert CUDA.settings(for_cuda)["sdpa_kernel"] == "19"


@pytest.mark.parametrize("change", ["another axis", "another op"])
def test_webgpu_is_trusted_only_with_a_group_query_attention_on_one_query(change):
    model = finished(as_decoder(cached()), "webgpu")
    (branch,) = (node for node in model.graph if node.op_type == "If")
    (kernel,) = (x for x in q.attr(branch, "then_branch") if x.op_type == "GroupQueryAttention")
    if change == "another op":
        kernel.op_type = "MultiHeadAttention"
    else:
        size = branch.inputs[0].producer().inputs[0].producer()
        size.replace_input_with(0, next(x for x in model.graph.inputs if x.name == "m"))
    assert f"{kernel.op_type} is known to be wrong" in WEBGPU.known_fault(model)


@pytest.mark.parametrize("provider", ["cpu", pytest.param("webgpu", marks=pytest.mark.webgpu)])
@pytest.mark.parametrize("is_broken", [False, True])
def test_validation_finds_a_fault_that_only_a_shared_buffer_shows(tmp_path, provider, is_broken):
    original, path = as_decoder(cached()), tmp_path / "model.onnx"
    model, names = finished(original.clone(), "webgpu"), [x.name for x in original.graph.outputs]
    if is_broken:  # it reads the past from the buffer's end, and not from its start
        (branch,) = (node for node in model.graph if node.op_type == "If")
        for node in q.attr(branch, "else_branch"):
            if node.op_type == "Slice" and q.integers(node.inputs[1]) == [0]:
                b = Builder(node)
                node.replace_input_with(1, b.Neg(node.inputs[2]))
                node.replace_input_with(2, b.const([2**62]))
    ir.save(model, path)
    inputs = decoder_step(original, 1, 4, 7, "causal")
    expected = dict(zip(names, run(in_standard_ops(original), inputs), strict=True))
    cases, on = [Case(Sample("a step", inputs), expected)], provider_named(provider)
    outcome = run_checks(path, cases, Criteria(), ProvidersToCheck([on], on, lambda *_: None))
    validation = outcome.validation(cases)
    results = {(x.sample, x.passed) for x in validation.checks[0].comparisons}
    assert results == {("a step", True), (f"a step{IN_PLACE}", not is_broken)}
    assert validation.passed != is_broken
    if is_broken:
        diagnosis = diagnose_saved(path, validation, cases[0], Criteria(), on.kernels)
        assert "not with the one buffer" in diagnosis.message


@pytest.mark.webgpu
@pytest.mark.parametrize(("size", "dtype"), [(8, F), (64, H), (256, H)])
def test_webgpus_kernels_give_the_same_at_any_step(size, dtype):
    model = as_decoder(cached(size, scale=size**-0.5))
    original = in_standard_ops(model)
    model = finished(in_fp16(model) if dtype == H else model, "webgpu")
    session = sessions.open_session(model, WEBGPU)
    for sizes in [(2, 1, 0), (3, 1, 200), (2, 40, 0), (2, 33, 5)]:
        inputs = decoder_step(model, *sizes)
        wide = {name: x.astype(F) if x.dtype == H else x for name, x in inputs.items()}
        found = sessions.run(session, inputs, WEBGPU.device).values()
        for actual, expected in zip(found, run(original, wide), strict=True):
            assert_close(actual, expected, 1e-5 if dtype == F else 1e-2)


def errors_on_webgpu(model, inputs):
    """The SNR of the first output as emulated, and on the real kernels."""
    exact, emulated = (
        run(in_standard_ops(model, EmulateFp16(WEBGPU.kernels, rounding)), inputs)[0]
        for rounding in (False, True)
    )
    real = sessions.open_session(model, WEBGPU).run(None, inputs)[0]
    return snr(emulated, exact), snr(real, exact)


@pytest.mark.webgpu
@pytest.mark.parametrize(("past", "mean"), [(20, 0), (2000, 0), (2000, 3)])
def test_the_emulation_of_a_token_errs_at_least_as_much_as_webgpu(past, mean):
    model = finished(in_fp16(as_decoder(cached(64, scale=0.11))), "webgpu")
    inputs = decoder_step(model, 2, 1, past, "causal")
    inputs["past_key_values.v"] += mean
    emulated, real = errors_on_webgpu(model, inputs)
    assert real - 9 < emulated < real + 1


def two_caches(second="c = Cast<to=10>(b)  j = Concat<axis=2>(c, x)  r = Cast<to=1>(j)"):
    text = f"""(float16[1,1,s,4] x, float[1,1,p,4] a, float[1,1,p,4] b)
        => (float16[1,1,t,4] logits, float[1,1,t,4] y, float[1,1,t,4] r) {{
        h = Cast<to=10>(a)  i = Concat<axis=2>(h, x)  y = Cast<to=1>(i)  logits = Neg(i)  {second} }}"""
    model = parse(text)
    for index, pair in enumerate(zip(model.graph.inputs[1:], model.graph.outputs[1:], strict=True)):
        pair[0].name, pair[1].name = f"past_key_values.{index}", f"present.{index}"
    return model


def test_a_cache_that_is_fp16_inside_is_fp16_outside():
    model = two_caches()
    inputs = feeds(model)
    expected = run(model, inputs)
    assert KeepCacheInFp16()(model).modified and not KeepCacheInFp16()(model).modified
    onnx.checker.check_model(ir.to_proto(model), full_check=True)
    assert ops(model) == ["Concat", "Neg", "Concat"]
    assert [x.name for x in model.graph.outputs] == ["logits", "present.0", "present.1"]
    found = run(model, {name: x.astype(H) for name, x in inputs.items()})
    for actual, wanted in zip(found, expected, strict=True):
        np.testing.assert_array_equal(actual, wanted.astype(H), strict=True)


def test_one_layer_in_fp32_keeps_the_whole_cache_in_fp32():
    in_fp32 = two_caches("c = Cast<to=1>(x)  r = Concat<axis=2>(b, c)")
    check_untouched(KeepCacheInFp16, in_fp32, "needs its cache in fp32")
    check_untouched(KeepCacheInFp16, as_decoder(cached()))


def norm(dtype="float", shape="b,s,16", skip=None, last="y = Mul(n, g)", epsilon=1e-6, **weights):
    """In fp16, it is the norm as a precision plan leaves it."""
    first = "t = Add(x, z)" if skip else "t = Neg(x)"
    first += "  w = Cast<to=1>(t)" if dtype == "float16" else ""
    w, width = ("w" if dtype == "float16" else "t"), int(shape.rpartition(",")[2])
    text = f"""({dtype}[{shape}] x, {dtype}[{skip or shape}] z) => ({dtype}[{shape}] y, {dtype}[{shape}] u) {{
        {first}  p = Pow({w}, two)  m = ReduceMean(p, axes)  a = Add(m, e)  d = Sqrt(a)
        r = Reciprocal(d)  n = Mul({w}, r)  {last}  u = Neg(t) }}"""
    gamma = np.random.default_rng(0).standard_normal(width).astype(F)
    model = parse(text, two=F(2), axes=[-1], e=F(epsilon), g=gamma, half=gamma.astype(H), **weights)
    make_names_unique(model)
    return model


HALF = {"dtype": "float16", "last": "c = Cast<to=10>(n)  y = Mul(c, half)"}
KERNEL = "SkipSimplifiedLayerNormalization"
ALONE = f"Reshape {KERNEL} Shape Reshape"


@pytest.mark.parametrize(
    ("variant", "expected"),
    [
        ({"skip": "b,s,16"}, f"{KERNEL} Neg"),
        ({"skip": "1,s,16"}, f"Add {ALONE} Neg"),
        ({"shape": "b,s,4,16"}, f"Neg {ALONE} Neg"),
        (HALF | {"skip": "b,s,16"}, f"{KERNEL} Neg"),
        (HALF, f"Neg {ALONE} Neg"),
        (HALF | {"epsilon": 1e-12}, f"Neg Cast {ALONE} Cast Neg"),
        (HALF | {"last": "k = Mul(n, g)  y = Cast<to=10>(k)"}, f"Neg Cast {ALONE} Cast Neg"),
    ],
)
def test_an_rms_norm_becomes_one_kernel_in_the_plans_type(variant, expected):
    model = norm(**variant)
    inputs = {name: x * 300 for name, x in feeds(model).items()}  # their squares overflow fp16
    tolerance = 2e-3 if "dtype" in variant else 1e-6
    check_pass(FuseSkipRmsNorm, model, expected, inputs=inputs, tolerance=tolerance)


def test_a_norm_whose_statistics_are_read_is_left():
    check_untouched(FuseSkipRmsNorm, norm(last="y = Add(n, d)"))


@pytest.mark.webgpu
@pytest.mark.parametrize("shape", ["1,1,1024", "2,9,72"])  # one wide row has a shader of its own
@pytest.mark.parametrize("has_skip", [False, True])
def test_the_emulation_of_a_norm_errs_as_much_as_webgpu(shape, has_skip):
    model = norm(**HALF, shape=shape, skip=has_skip and shape)
    FuseSkipRmsNorm()(model)
    emulated, real = errors_on_webgpu(model, {name: x * 300 for name, x in feeds(model).items()})
    assert real > 55 and emulated == pytest.approx(real, abs=1.5)


def test_a_rotary_embedding_is_emulated_step_by_step():
    model = rotary()
    FuseRotary()(model)
    check_pass(ExpandFusedOps, model, b=2, s=5)
    assert "RotaryEmbedding" not in ops(model)


def test_an_fp16_head_scores_only_the_last_token():
    model = in_fp16(head(), io=False)
    mask = np.array([[1, 1, 1, 1], [0, 1, 1, 1], [1, 1, 0, 0]])
    inputs = feeds(model, b=3, s=4) | {"attention_mask": mask}
    expected = run(model, inputs)[0]
    assert KeepLastLogits()(model).modified
    assert_close(run(model, inputs)[0][:, 0], expected[[0, 1, 2], [3, 3, 1]], 1e-3)
    assert all(each.shape_arithmetic for each in predict_for(model, CUDA).fallbacks)


def validated_on_the_cpu(model, original, path, *sizes):
    ir.save(model, path)
    inputs, on = decoder_step(original, *sizes, "causal"), provider_named("cpu")
    names = [x.name for x in original.graph.outputs]
    expected = dict(zip(names, run(in_standard_ops(original), inputs), strict=True))
    cases = [Case(Sample("a step", inputs), expected)]
    outcome = run_checks(path, cases, Criteria(), ProvidersToCheck([on], on, lambda *_: None))
    return outcome.validation(cases)


def test_validation_finds_a_graph_that_needs_the_unused_positions_to_be_zero(tmp_path):
    original = as_decoder(cached())
    model = finished(original.clone(), "webgpu")
    (branch,) = (node for node in model.graph if node.op_type == "If")
    slices = [node for node in q.attr(branch, "else_branch") if node.op_type == "Slice"]
    unused = next(x.outputs[0] for x in slices if q.integers(x.inputs[2]) == [2**62])
    (present,) = unused.consumers()
    b = Builder(present)
    present.replace_input_with(0, b.Add(present.inputs[0], b.ReduceSum(unused)))
    (check,) = validated_on_the_cpu(model, original, tmp_path / "model.onnx", 1, 4, 7).checks
    assert {x.in_place for x in check.comparisons if not x.passed} == {True}


def test_the_validated_step_is_not_the_first_on_its_binding(monkeypatch):
    model = finished(as_decoder(cached()), "webgpu")
    session, inputs = sessions.open_session(model), decoder_step(model, 1, 4, 7, "causal")
    calls, real = [], device_tensors.InPlaceBinding.run

    def recorded(binding, given, output):
        calls.append((binding, np.array_equal(given["input_ids"], inputs["input_ids"])))
        return real(binding, given, output)

    monkeypatch.setattr(device_tensors.InPlaceBinding, "run", recorded)
    logits = cache_buffers.step_in_place(session, provider_named("cpu"), inputs)["logits"]
    assert calls == [(calls[0][0], False), (calls[0][0], True)]
    assert_close(logits, session.run(["logits"], inputs)[0])


@pytest.mark.parametrize(("length", "ran"), [(127, True), (128, False)])
def test_a_note_says_when_no_step_ran_in_place(tmp_path, length, ran):
    original = as_decoder(cached())
    model = finished(original.clone(), "webgpu")
    validation = validated_on_the_cpu(model, original, tmp_path / "model.onnx", 2, length, 0)
    assert validation.passed and any(x.in_place for x in validation.checks[0].comparisons) == ran
    assert ["no sample could run" in note for note in validation.notes] == ([] if ran else [True])
