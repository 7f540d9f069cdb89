"""Have each format's own library pack the tests' quantized checkpoints.

The libraries are not dependencies. Install them beside the project's environment:

pip install --no-deps --target LIBRARIES auto-gptq==0.7.1 auto-round==0.16.1 \\
    autoawq==0.2.7.post3 compressed-tensors==0.21.0 loguru py-cpuinfo
PYTHONPATH=LIBRARIES:tests python tools/pack_fixtures.py

compressed-tensors no longer writes act-order groups. With 0.12.2 (and frozendict) first on the
path, give the one name ct-4-act-order.
"""

from __future__ import annotations

import importlib
import importlib.util
import json
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import quantized_checkpoints as fixtures
import torch
from safetensors.torch import save_file

Packed = tuple[dict[str, Any], dict[str, torch.Tensor]]


def _module(name: str) -> Any:
    """Import a module without its packages' `__init__`, which need an older transformers."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        package = ".".join(parts[:depth])
        if package not in sys.modules and (spec := importlib.util.find_spec(package)):
            sys.modules[package] = importlib.util.module_from_spec(spec)
    return importlib.import_module(name)


def _gptq(name: str) -> Packed:
    variant, model, tensors = fixtures.VARIANTS[name], fixtures.dequantized(name), {}
    size, is_second = variant.block[1] or -1, name == "gptq-v2"
    if is_second:  # GPTQModel has no wheel. AutoRound writes its second format too.
        sys.modules.setdefault("datasets", mock.MagicMock())  # only its calibration needs that
        cls = importlib.import_module("auto_round_extension.torch.qlinear_torch").QuantLinear
    else:
        cls = _module("auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear
    for path, (outputs, inputs) in variant.layers.items():
        grid = fixtures.grid(name, path)
        layer = cls(variant.bits, size, inputs, outputs, True)  # AutoGPTQ always asked for a bias
        layer.device, linear = "cpu", model.get_submodule(path)
        linear.bias = torch.nn.Parameter(torch.zeros(outputs))
        layer.pack(linear, grid.scales, grid.zeros.clone(), grid.groups.int())
        layer.scales, layer.bias = layer.scales.float(), layer.bias.detach().float()
        torch.testing.assert_close(layer(torch.eye(inputs)).T, grid.weight)
        tensors |= {f"{path}.{key}": x for key, x in layer.half().state_dict().items()}
    settings = {"quant_method": "gptq", "bits": variant.bits, "group_size": size}
    settings |= {"sym": variant.symmetric, "desc_act": variant.act_order, "damp_percent": 0.1}
    return settings | ({"checkpoint_format": "gptq_v2"} if is_second else {}), tensors


def _awq(name: str) -> Packed:
    variant, model, tensors = fixtures.VARIANTS[name], fixtures.dequantized(name), {}
    gemm, size = _module("awq.modules.linear.gemm"), variant.block[1]
    for path in variant.layers:
        grid = fixtures.grid(name, path)
        scales, zeros = grid.scales.T.contiguous(), grid.zeros.T.contiguous()
        layer = gemm.WQLinear_GEMM.from_linear(
            model.get_submodule(path), 4, size, False, scales, zeros
        )
        unpacked = gemm.dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size)
        torch.testing.assert_close(unpacked.T, grid.weight)
        tensors |= {f"{path}.{key}": x for key, x in layer.state_dict().items()}
    settings = {"quant_method": "awq", "bits": 4, "group_size": size, "zero_point": True}
    return settings | {"version": "gemm", "modules_to_not_convert": None}, tensors


def _compressed_tensors(name: str) -> Packed:
    library = importlib.import_module("compressed_tensors")
    quantization = importlib.import_module("compressed_tensors.quantization")
    variant, model = fixtures.VARIANTS[name], fixtures.dequantized(name)
    rows, columns = variant.block
    kind = "float" if variant.is_float else "int"
    weights = {"num_bits": variant.bits, "type": kind, "symmetric": variant.symmetric}
    if columns is None:
        weights["strategy"] = "tensor" if rows is None else "channel"
    elif rows == 1:
        weights |= {"strategy": "group", "group_size": columns}
        weights |= {"actorder": "group"} if variant.act_order else {}
    else:
        weights |= {"strategy": "block", "block_structure": [rows, columns]}
    has_table = "model.embed_tokens" in variant.layers
    scheme = {"targets": ["Linear", *["Embedding"] * has_table], "weights": weights}
    if variant.is_float or name == "ct-w8a8":
        scheme["input_activations"] = {"num_bits": 8, "type": kind, "strategy": "tensor"}
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for path in variant.layers:
        grid, layer = fixtures.grid(name, path), model.get_submodule(path)
        offset = 0 if variant.is_float else 2 ** (variant.bits - 1)
        given = {"weight_scale": grid.scales, "weight_zero_point": grid.zeros - offset}
        given |= {"weight_g_idx": grid.groups, "input_scale": torch.ones(1)}
        for key, value in given.items():
            if hasattr(layer, key):
                getattr(layer, key).data.copy_(value.reshape(getattr(layer, key).shape))
        layer.quantization_status = quantization.QuantizationStatus.FROZEN
    compressor = library.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    state = model.state_dict().items()
    tensors = {key: x.clone() for key, x in state if key.rpartition(".")[0] in variant.layers}
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        compressor.update_config(folder)
        settings = json.loads(Path(folder, "config.json").read_text())["quantization_config"]
    compressor.decompress_model(model)
    for path in variant.layers:
        torch.testing.assert_close(
            model.get_submodule(path).weight, fixtures.grid(name, path).weight
        )
    return settings, tensors


def main(names: list[str]) -> None:
    packers = {"gptq": _gptq, "awq": _awq, "ct": _compressed_tensors}
    path = fixtures.FIXTURES / "configs.json"
    configs = json.loads(path.read_text()) if path.is_file() else {}
    for name in names or [x for x in fixtures.VARIANTS if x != "ct-4-act-order"]:
        with torch.no_grad():
            configs[name], tensors = packers[name.partition("-")[0]](name)
        tensors = {key: x.contiguous() for key, x in tensors.items()}
        save_file(tensors, fixtures.FIXTURES / f"{name}.safetensors")
        path.write_text(json.dumps(configs, indent=1, sort_keys=True) + "\n")


if __name__ == "__main__":
    main(sys.argv[1:])
