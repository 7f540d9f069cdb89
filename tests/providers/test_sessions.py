from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import onnxruntime as ort
import pytest
from helpers import parse

import export_model
from export_model.providers import sessions
from export_model.providers.lookup import provider_named
from export_model.providers.placement import find_placement


@pytest.mark.skipif(
    "CUDAExecutionProvider" in ort.get_available_providers(), reason="needs a build without CUDA"
)
@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_lands_on_the_cpu_is_refused(small_export):
    with pytest.raises(sessions.SessionError, match=r"^CUDAExecutionProvider did not start"):
        sessions.open_session(small_export / "model.onnx", provider_named("cuda"))


@pytest.mark.parametrize(
    ("taken", "left", "fault"),
    [
        ([], 1, "no real work"),
        (["Transpose"], 1, "no real work"),
        (["Relu"], 1, "no real work"),
        (["Conv"], 1, ""),
        (["MatMul"], 200, "only 1 of the 201 nodes"),
    ],
)
def test_a_provider_must_take_real_work(taken, left, fault):
    def part(provider, ops):
        nodes = [SimpleNamespace(name="node", op_type=op) for op in ops]
        return SimpleNamespace(ep_name=provider, get_nodes=lambda: nodes)

    parts = [
        part("CoreMLExecutionProvider", taken),
        part("CPUExecutionProvider", ["MatMul"] * left),
    ]
    session = SimpleNamespace(get_provider_graph_assignment_info=lambda: parts)
    found = find_placement(session, provider_named("coreml"))
    assert (fault in found.fault, bool(found.fault)) == (True, bool(fault))
    assert (list(found.taken), found.left_on_cpu) == (taken, ["node (MatMul)"] * left)


@pytest.mark.parametrize(
    ("provider", "given", "disabled"),
    [
        ("cpu", ("CPUExecutionProvider", {}), None),
        ("cuda", ("CUDAExecutionProvider", {"use_tf32": "0", "sdpa_kernel": "27"}), None),
        ("coreml", ("CoreMLExecutionProvider", {"ModelFormat": "MLProgram"}), ["MatMulAddFusion"]),
    ],
)
def test_sessions_are_opened_with_the_right_options(
    small_export, monkeypatch, provider, given, disabled
):
    seen = {}

    def refuse(model, options, **keywords):
        seen.update(keywords)
        raise RuntimeError("no device")

    monkeypatch.setattr(ort, "InferenceSession", refuse)
    with pytest.raises(sessions.SessionError, match=f"load the graph on {provider}: no device$"):
        sessions.open_session(small_export / "model.onnx", provider_named(provider))
    assert seen == {"providers": [given], "enable_fallback": False, "disabled_optimizers": disabled}


HALF_CONV = "h = Cast<to=10>(x) c = Conv(h, h) y = Cast<to=1>(c)"
AS_LENGTH = (
    "b = Ceil(a) one = Constant<value_ints=[1]>() d = Reshape(b, one) length = Cast<to=7>(d)"
)


@pytest.mark.parametrize(
    ("body", "tf32"),
    [
        ("y = Conv(x, x)", False),
        (HALF_CONV, True),
        ("h = Cast<to=10>(x) c = MatMul(h, h) y = Cast<to=1>(c)", True),
        ("a = MatMul(x, x) h = Cast<to=10>(a) c = MatMul(h, h) y = Cast<to=1>(c)", False),
        (f"{HALF_CONV} z = MatMul(y, y)", True),
        (f"{HALF_CONV} a = MatMul(x, x) b = Neg(a) z = Sin(b)", False),
        (f"{HALF_CONV} a = MatMul(x, x) {AS_LENGTH} z = ConstantOfShape(length)", False),
        (f"{HALF_CONV} a = MatMul(x, x) {AS_LENGTH} z = Neg(length)", True),
    ],
)
def test_tf32_is_off_unless_it_is_harmless_or_fp16_convolutions_need_it(body, tf32):
    model = parse(f"(float[1,1,1,1] x) => (float[1,1,1,1] y) {{ {body} }}")
    assert provider_named("cuda").settings(model).get("use_tf32") == (None if tf32 else "0")


def test_coreml_caches_only_a_graph_that_has_a_key(unet_export):
    def settings(*options):
        return provider_named("coreml").settings(ir.load(unet_export(*options)[0] / "model.onnx"))

    assert "ModelCacheDirectory" not in settings("--fp16")
    cache = settings("--fp16", "--optimize-for", "coreml")["ModelCacheDirectory"]
    assert Path(cache).parts[-2:] == ("export-model", "coreml")


def test_io_binding_gives_the_same_outputs(small_export):
    session, x = export_model.load(small_export, "cpu").session, np.ones((3, 32), np.float32)
    np.testing.assert_array_equal(
        sessions.run(session, {"input": x}, "cpu")["output"],
        session.run(None, {"input": x})[0],
    )
