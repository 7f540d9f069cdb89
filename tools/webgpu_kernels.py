"""Rewrite export_model/providers/webgpu/kernels.json, by trying one node at a time.

Run it when the tested release of the plugin changes. It needs an adapter; a software one will do.
"""

import json
from pathlib import Path

import onnx
import onnx_ir as ir
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from export_model.graph.ops import MICROSOFT, OPSET
from export_model.providers.availability import require
from export_model.providers.lookup import provider_named
from export_model.providers.placement import find_placement
from export_model.providers.sessions import SessionError, open_session

TABLE = Path(__file__).parent.parent / "export_model" / "providers" / "webgpu" / "kernels.json"
PROVIDER = provider_named("webgpu")
TYPES = ["float", "float16", "int32", "int64", "bool", "uint8", "int8", "uint32", "double"]
FUSED = [
    "BiasAdd", "BiasGelu", "BiasSplitGelu", "CausalConvWithState", "FastGelu",
    "GatherBlockQuantized", "Gelu", "GroupQueryAttention", "LinearAttention", "MatMulNBits",
    "MultiHeadAttention", "QuickGelu", "RotaryEmbedding", "SkipLayerNormalization",
    "SkipSimplifiedLayerNormalization",
]  # fmt: skip
ATTRIBUTES = {
    "axis": 0, "blocksize": 2, "direction": "LEFT", "equation": "i->i", "hidden_size": 1,
    "kernel_shape": [1, 1], "num_heads": 1, "size": 1, "to": 1, "K": 32, "N": 1, "block_size": 32,
    "kv_num_heads": 1, "q_num_heads": 1, "then_branch": None, "else_branch": None,
}  # fmt: skip
"""Values for the attributes that some op requires."""


def branch(name: str, dtype: ir.DataType) -> ir.Graph:
    value = ir.tensor([0], dtype)
    node = ir.node("Constant", [], {"value": value}, outputs=[ir.val(name, dtype)])
    return ir.Graph([], node.outputs, nodes=[node], name=name)


def is_taken(schema, opset: int, types: dict[str, str]) -> bool:
    def needed(formals, prefix: str) -> list[ir.Value]:
        formals = [x for x in formals if x.option.name != "Optional"] or formals[:1]
        names = (types.get(x.typeStr, x.typeStr[7:-1]) for x in formals)
        return [ir.val(f"{prefix}{i}", ir.DataType[name.upper()]) for i, name in enumerate(names)]

    inputs, outputs = needed(schema.inputs, "x"), needed(schema.outputs, "y")
    if schema.name == "GroupQueryAttention":  # optional inputs come before its lengths
        inputs[1:1] = [None] * 4
    if schema.name == "Resize":
        inputs += [None, ir.val("scales", ir.DataType.FLOAT, [4])]
    wanted = [k for k, x in schema.attributes.items() if x.required or k == "hidden_size"]
    attributes = {name: ATTRIBUTES[name] for name in wanted}
    attributes |= {"to": int(outputs[0].dtype)} if "to" in attributes else {}
    if schema.name == "If":
        attributes = {name: branch(name, outputs[0].dtype) for name in wanted}
    node = ir.node(schema.name, inputs, attributes, domain=schema.domain, outputs=outputs)
    graph = ir.Graph(
        list(filter(None, inputs)), outputs, nodes=[node], opset_imports={"": opset, MICROSOFT: 1}
    )
    try:
        session = open_session(ir.Model(graph, ir_version=10), PROVIDER, as_written=True)
    except SessionError:
        return False
    return schema.name in find_placement(session, PROVIDER).taken


def kernel(schema, opset: int) -> dict[str, str] | None:
    """The types that it takes for each type variable, while the others keep a usual one."""
    allowed = {
        each.type_param_str: [name for name in TYPES if f"tensor({name})" in each.allowed_type_strs]
        for each in schema.type_constraints
    }
    required = {name for name, each in schema.attributes.items() if each.required}
    if not all(allowed.values()) or required - ATTRIBUTES.keys():
        return None
    for favourite in TYPES[:5]:
        usual = {k: favourite if favourite in names else names[0] for k, names in allowed.items()}
        if is_taken(schema, opset, usual):
            return {
                k: " ".join(sorted(x for x in names if is_taken(schema, opset, usual | {k: x})))
                for k, names in allowed.items()
            }
    return None


def main() -> None:
    require(PROVIDER)
    current = {
        (schema.name, schema.since_version)
        for each in onnx.defs.get_all_schemas()
        for opset in range(OPSET - 3, OPSET + 4)
        if not each.domain and onnx.defs.has(each.name, opset)
        for schema in [onnx.defs.get_schema(each.name, opset)]
    }
    found: dict[str, dict[str, dict[str, str]]] = {}
    for schema in get_all_operator_schema():
        version, fused = schema.since_version, schema.domain == MICROSOFT and schema.name in FUSED
        standard = not schema.domain and (schema.name, version) in current
        if (fused or standard) and (types := kernel(schema, OPSET if fused else max(version, 7))):
            name = f"{schema.domain}.{schema.name}".lstrip(".")
            found.setdefault(name, {})[f"{version}-{version}"] = types
    lines = [f"{json.dumps(k)}: {json.dumps(x, sort_keys=True)}" for k, x in sorted(found.items())]
    plugin = next(x for x in onnxruntime.get_ep_devices() if x.ep_name == PROVIDER.onnxruntime_name)
    head = f'{{"onnxruntime-ep-webgpu": "{plugin.ep_metadata["version"]}", "kernels": {{\n'
    TABLE.write_text(head + ",\n".join(lines) + "\n}}\n")


if __name__ == "__main__":
    main()
