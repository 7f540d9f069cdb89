"""The emulation of WebGPU's kernels. The real kernels are the oracle."""

import numpy as np
import pytest
from helpers import parse

from export_model.execution.reference_cpu import in_standard_ops
from export_model.precision.mixed.emulation import EmulateFp16
from export_model.providers import sessions
from export_model.providers.lookup import provider_named

pytestmark = pytest.mark.webgpu
WEBGPU = provider_named("webgpu")
RNG = np.random.default_rng(0)
PRODUCT = "y = MatMul(x, w)"


def normal(*shape):
    return RNG.standard_normal(shape)


def weights_of(keys, spread):
    powers = np.exp(spread * normal(2, 32, keys))
    return powers / powers.sum(-1, keepdims=True)


def signs(block):
    return np.tile(np.repeat([1.0, -1], block), 1024 // block)[:, None] * np.ones((1, 8))


def snrs(body, x, weights):
    """Of the real kernel and of its emulation. A result that is not finite gives -inf."""
    halves = {
        k: v.astype(np.float16) if isinstance(v, np.ndarray) else v for k, v in weights.items()
    }
    model = parse(f"(float16{list(x.shape)} x) => (float16[] y) {{ {body} }}", **halves)

    def result(graph, provider=None):
        session = sessions.open_session(graph, provider, as_written=provider is None)
        return sessions.run(session, {"x": x.astype(np.float16)})["y"].astype(float)

    exact = result(in_standard_ops(model, EmulateFp16(rounding=False)))
    found = result(model, WEBGPU), result(in_standard_ops(model, EmulateFp16(WEBGPU.kernels)))
    return [
        10 * np.log10(np.mean(exact**2) / np.mean((y - exact) ** 2))
        if np.isfinite(y).all()
        else -np.inf
        for y in found
    ]


USUAL = {
    **{f"{terms} terms": (PRODUCT, normal(32, terms), {"w": normal(terms, 64)}) for terms in (16, 512, 4096)},
    "mostly zeros": (PRODUCT, np.maximum(normal(32, 2048) - 1.3, 0), {"w": normal(2048, 64)}),
    "subnormal": (PRODUCT, normal(32, 512) / 1e3, {"w": normal(512, 64) / 1e3}),
    "4096 keys": (PRODUCT, weights_of(4096, 1), {"w": normal(2, 4096, 32) + normal(2, 1, 32)}),
    "gemm": ("y = Gemm<alpha=0.5>(x, w, b)", normal(32, 512), {"w": normal(512, 64), "b": normal(64)}),
    "gemm, transposed": ("y = Gemm<transA=1>(x, w)", normal(512, 32), {"w": normal(512, 64)}),
    "conv": ("y = Conv<pads=[1,1,1,1]>(x, w, b)", normal(2, 128, 8, 8), {"w": normal(16, 128, 3, 3), "b": normal(16)}),
    "edge filter": ("y = Conv(x, w)", 10 * normal(1, 64, 1, 1) + normal(1, 64, 8, 8), {"w": normal(16, 64, 1, 1) * np.tile([-1.0, 0, 1], (3, 1))}),
    "depthwise": ("y = Conv<group=16>(x, w)", normal(1, 16, 12, 12), {"w": normal(16, 1, 7, 7)}),
    "1-d": ("y = Conv<strides=[2]>(x, w)", normal(1, 64, 40), {"w": normal(16, 64, 5)}),
    "softmax": ("y = Softmax(x)", normal(64, 256), {}),
    "mean": ("y = ReduceMean(x, a)", normal(32, 4096), {"a": [1]}),
    "cumsum": ("y = CumSum(x, a)", RNG.random((4, 4096)), {"a": 1}),
    "silu": ("s = Sigmoid(x) y = Mul(x, s)", normal(64, 64) / 3 - 3.5, {}),
    **{
        f"{op}, off centre": (f"y = {op}(x, g, b)", normal(2, 64, 64) + 30, {"g": normal(64), "b": normal(64)})
        for op in ("InstanceNormalization", "LayerNormalization")
    },
    **{f"{op} near 0": (f"y = {op}(x)", normal(64, 64) / 300, {}) for op in ("Elu", "Erf", "Tanh")},
    **{
        f"{op} near -3.5": (f"y = {op}(x)", normal(64, 64) / 3 - 3.5, {})
        for op in ("Exp", "Gelu", 'Gelu<approximate="tanh">', "HardSwish", "Softplus")
    },
}  # fmt: skip
UNKIND = {
    "all ones": (PRODUCT, np.ones((8, 4096)), {"w": np.ones((4096, 8))}),
    "all positive": (PRODUCT, RNG.random((32, 4096)), {"w": RNG.random((4096, 64))}),
    **{f"all near {size}": (PRODUCT, size * (1 + normal(32, 1000) / 100), {"w": np.ones((1000, 8))}) for size in (0.1, 0.37, 1.3)},
    **{f"signs in blocks of {block}": (PRODUCT, 10 + normal(32, 2048), {"w": signs(block)}) for block in (1, 16, 256, 1024)},
    "cancelling past 65,504": (PRODUCT, 100 + normal(8, 2048), {"w": signs(1024)}),
    "even weights": (PRODUCT, weights_of(4096, 0.1), {"w": normal(2, 4096, 32) + normal(2, 1, 32)}),
    "vector": (PRODUCT, normal(32, 512), {"w": normal(512)}),
    "transposed conv": ("y = ConvTranspose<strides=[2,2]>(x, w, b)", normal(1, 128, 6, 6), {"w": normal(128, 16, 4, 4), "b": normal(16)}),
    "einsum": ('y = Einsum<equation="ik,kj->ij">(x, w)', normal(32, 512), {"w": normal(512, 64)}),
    "long sum": ("y = ReduceSum(x, a)", normal(8, 40960) / 100 + 0.3, {"a": [1]}),
    "mean of a large sum": ("y = GlobalAveragePool(x)", normal(2, 4, 64, 64) + 30, {}),
    "mean of over 65,504": ("y = ReduceMean(x, a)", normal(2, 70_000), {"a": [1]}),
    "norm of a large sum": ("y = ReduceL2(x, a)", normal(4, 4096) * 10, {"a": [1]}),
    "constant row": ("y = LayerNormalization<epsilon=1e-12>(x, g, g)", np.zeros((2, 8)), {"g": normal(8)}),
    "gemm, weight transposed": ("y = Gemm<transB=1>(x, w)", normal(32, 512), {"w": normal(64, 512)}),
}  # fmt: skip


@pytest.mark.parametrize("case", USUAL.values(), ids=USUAL)
def test_it_is_close(case):
    real, emulated = snrs(*case)
    assert emulated == pytest.approx(real, abs=3)


@pytest.mark.parametrize("case", UNKIND.values(), ids=UNKIND)
def test_it_is_never_kinder_than_its_margin(case):
    real, emulated = snrs(*case)
    assert emulated <= real + WEBGPU.kernels.margin_db
