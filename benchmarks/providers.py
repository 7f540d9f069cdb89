"""Our CUDA and CoreML graphs beside onnxruntime's own tools.

Nothing here runs on those providers.
"""

from __future__ import annotations

from collections import Counter

from onnxruntime.tools.mobile_helpers import usability_checker
from onnxruntime.tools.onnx_model_utils import ModelProtoWithShapeInfo
from onnxruntime.transformers import optimizer
from workloads import WORKLOADS, table

from export_model.logs import quiet_libraries

OPS = (
    "NhwcConv Conv GroupNorm SkipGroupNorm InstanceNormalization MultiHeadAttention Softmax "
    "BiasSplitGelu BiasAdd SkipLayerNormalization LayerNormalization Transpose"
)


def cuda() -> None:
    sd15 = WORKLOADS["sd15"]
    _, report = sd15.ours("cuda", "--fp16", "--optimize-for=cuda", "--no-validate")
    ours = {kind.rpartition(".")[2]: count for kind, count in report["after"]["ops"].items()}
    columns = {"Ours": Counter(ours)}
    stock = str(sd15.stock(static=False))
    graph = optimizer.optimize_model(
        stock, model_type="unet", opt_level=0, use_gpu=True
    ).model.graph
    columns["onnxruntime's"] = Counter(n.op_type for n in graph.node if n.op_type != "Constant")
    rows = [[op, *(counts[op] for counts in columns.values())] for op in OPS.split()]
    table(
        ["Op", *columns], [*rows, ["All nodes", *(counts.total() for counts in columns.values())]]
    )


def coreml() -> None:
    rows = []
    for name in ("ddpm", "sd15"):
        path, report = WORKLOADS[name].ours(
            "coreml", "--fp16", "--optimize-for=coreml", "--no-validate"
        )
        model = ModelProtoWithShapeInfo(path).model_with_shape_info
        found = usability_checker.check_coreml_partitions(
            model, True, "coreml_supported_mlprogram_ops.md"
        )
        rows.append(
            [
                name,
                report["predicted_fit"][0]["partitions"],
                found.num_partitions,
                ", ".join(sorted(found.unsupported_ops)),
            ]
        )
    table(["Model", "Our prediction", "usability_checker", "Ops that it refuses"], rows)


if __name__ == "__main__":
    with quiet_libraries(printing=False):
        coreml()
        cuda()
