"""The emulation of ARM's fp16 kernels. The real kernels, under QEMU, are the oracle."""

import emulated_arm
import numpy as np
import onnx
import pytest
from helpers import parse, run, snr

from export_model.execution.reference_cpu import in_standard_ops
from export_model.graph.files import serialize
from export_model.precision.mixed.emulation import EmulateFp16
from export_model.providers import processors
from export_model.providers.lookup import emulated_provider

pytestmark = pytest.mark.arm
KERNELS = emulated_provider("arm").kernels
RNG = np.random.default_rng(0)
PRODUCT = "y = MatMul(x, w)"


def normal(*shape):
    return RNG.standard_normal(shape)


def signs(block):
    return np.tile(np.repeat([1.0, -1], block), 1024 // block)[:, None] * np.ones((1, 8))


def snrs(on_arm, body, x, weights):
    """Of the real kernel and of its emulation. A result that is not finite gives -inf."""
    halves = {
        k: v.astype(np.float16) if isinstance(v, np.ndarray) else v for k, v in weights.items()
    }
    model = parse(f"(float16{list(x.shape)} x) => (float16[] y) {{ {body} }}", **halves)
    inputs = {"x": x.astype(np.float16)}
    (exact,) = run(in_standard_ops(model, EmulateFp16(rounding=False)), inputs)
    (emulated,) = run(in_standard_ops(model, EmulateFp16(KERNELS)), inputs)
    found = on_arm(serialize(model), inputs)["y"], emulated
    return [snr(y, exact) if np.isfinite(y).all() else -np.inf for y in found]


USUAL = {
    **{f"{terms} terms": (PRODUCT, normal(8, terms), {"w": normal(terms, 32)}) for terms in (16, 512, 4096)},
    "one row": (PRODUCT, normal(1, 1024), {"w": normal(1024, 256)}),
    "subnormal": (PRODUCT, normal(8, 512) / 1e3, {"w": normal(512, 32) / 1e3}),
    "gemm": ("y = Gemm(x, w, b)", normal(8, 512), {"w": normal(512, 32), "b": normal(32)}),
    "conv": ("y = Conv<pads=[1,1,1,1]>(x, w, b)", normal(1, 64, 6, 6), {"w": normal(16, 64, 3, 3), "b": normal(16)}),
    "depthwise": ("y = Conv<group=16>(x, w)", normal(1, 16, 12, 12), {"w": normal(16, 1, 7, 7)}),
    "gemm from a large bias": ("y = Gemm(x, w, b)", normal(8, 512) / 1e3, {"w": normal(512, 32), "b": normal(32) + 24}),
    "fused with a large bias": ("p = MatMul(x, w) y = Add(p, b)", normal(2, 4, 512) / 1e3, {"w": normal(512, 32), "b": normal(32) + 24}),
    "conv from a large bias": ("y = Conv(x, w, b)", normal(1, 64, 6, 6) / 1e3, {"w": normal(16, 64, 3, 3), "b": normal(16) + 24}),
    "transposed conv": ("y = ConvTranspose(x, w)", normal(1, 64, 4, 4), {"w": normal(64, 8, 3, 3)}),
    "einsum": ('y = Einsum<equation="ik,kj->ij">(x, w)', normal(8, 512), {"w": normal(512, 32)}),
    "softmax": ("y = Softmax(x)", normal(32, 256), {}),
    "mean": ("y = ReduceMean(x, a)", normal(256, 256) + 300, {"a": [1]}),
    **{op: (f"y = {op}(x, g, b)", normal(2, 64, 64) + 30, {"g": normal(64), "b": normal(64)}) for op in ("InstanceNormalization", "LayerNormalization")},
    **{op: (f"y = {op}(x)", normal(32, 64), {}) for op in ("Erf", "Gelu", 'Gelu<approximate="tanh">', "Sigmoid", "Tanh")},
}  # fmt: skip
UNKIND = {
    "2048 keys": (PRODUCT, np.exp(normal(8, 2048)) / 3400, {"w": normal(2048, 32) + normal(1, 32)}),
    "Erf near 0": ("y = Erf(x)", normal(32, 64) / 300, {}),
    "all ones": (PRODUCT, np.ones((2, 4096)), {"w": np.ones((4096, 8))}),
    "all positive": (PRODUCT, RNG.random((8, 4096)), {"w": RNG.random((4096, 16))}),
    **{f"signs in blocks of {block}": (PRODUCT, 10 + normal(16, 2048), {"w": signs(block)}) for block in (1, 16, 1024)},
    "vector": (PRODUCT, normal(64, 512), {"w": normal(512)}),
    "gemm, transposed": ("y = Gemm<transB=1, alpha=0.5>(x, w, b)", normal(8, 1024), {"w": normal(32, 1024), "b": normal(32)}),
    **{f"pool around {mean}": ("y = GlobalAveragePool(x)", normal(2, 32, 32, 32) + mean, {}) for mean in (0, 1, 7)},
    **{f"{op} near -3.5": (f"y = {op}(x)", normal(32, 64) / 3 - 3.5, {}) for op in ("Gelu", 'Gelu<approximate="tanh">')},
}  # fmt: skip
NOT_FINITE = {
    "a sum that cancels": (PRODUCT, 100 + normal(2, 2048), {"w": signs(1024)}),
    "a mean of a large sum": ("y = GlobalAveragePool(x)", normal(1, 4, 64, 64) + 30, {}),
}


@pytest.mark.parametrize("case", USUAL.values(), ids=USUAL)
def test_it_is_close(case, on_arm):
    real, emulated = snrs(on_arm, *case)
    assert emulated == pytest.approx(real, abs=3)


@pytest.mark.parametrize("case", UNKIND.values(), ids=UNKIND)
def test_it_is_never_kinder_than_its_margin(case, on_arm):
    real, emulated = snrs(on_arm, *case)
    assert emulated <= real + KERNELS.margin_db


@pytest.mark.parametrize("case", NOT_FINITE.values(), ids=NOT_FINITE)
def test_it_overflows_where_the_kernel_does(case, on_arm):
    assert snrs(on_arm, *case) == [-np.inf, -np.inf]


def probe_on(run_graph, monkeypatch):
    def run_text(text, x):
        graph = onnx.parser.parse_model(text).SerializeToString()
        return list(run_graph(graph, {"x": x}).values())

    monkeypatch.setattr(processors, "_run", run_text)
    return processors.sums_in_fp16.__wrapped__()


def test_the_probe_finds_fp16_sums(on_arm, monkeypatch):
    assert probe_on(on_arm, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize(("cpu", "expected"), [("cortex-a53", False), ("max", True)])
def test_the_probe_goes_by_the_kernels(cpu, expected, monkeypatch):
    """With SME, products sum in fp32, and most convolutions still do not."""
    with emulated_arm.processor(cpu) as run_graph:
        assert probe_on(run_graph, monkeypatch) == expected
