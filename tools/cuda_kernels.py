"""Rewrite export_model/providers/cuda/kernels.json from the installed onnxruntime-gpu.

Run it when the tested release of onnxruntime changes. The CUDA provider's library must load.
"""

import json
from pathlib import Path

import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_opkernel_def

TABLE = Path(__file__).parent.parent / "export_model" / "providers" / "cuda" / "kernels.json"


def main() -> None:
    found: dict[str, dict[str, dict[str, set[str]]]] = {}
    for kernel in get_all_opkernel_def():
        if kernel.provider != "CUDAExecutionProvider" or kernel.domain not in ("", "com.microsoft"):
            continue
        first, last = kernel.version_range
        # An open range matches only the op's revision that it starts at.
        versions = f"{first}-{last if last < 1000 else first}"
        name = f"{kernel.domain}.{kernel.op_name}".lstrip(".")
        variables = found.setdefault(name, {}).setdefault(versions, {})
        for variable, types in kernel.type_constraints.items():
            plain = (each[7:-1] for each in types if each.startswith("tensor("))
            variables.setdefault(variable, set()).update(plain)
    if not found:
        raise SystemExit("This onnxruntime lists no CUDA kernel.")
    lines = [
        f"{json.dumps(name)}: "
        f"{json.dumps(rows, sort_keys=True, default=lambda s: ' '.join(sorted(s)))}"
        for name, rows in sorted(found.items())
    ]
    head = f'{{"onnxruntime": "{onnxruntime.__version__}", "kernels": {{\n'
    TABLE.write_text(head + ",\n".join(lines) + "\n}}\n")


if __name__ == "__main__":
    main()
