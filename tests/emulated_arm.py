"""onnxruntime's real ARM kernels, under QEMU. `make arm-emulator` sets that up."""

import contextlib
import subprocess
import tempfile
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent / "build" / "arm"
_SERVER = """
import sys
import numpy as np
import onnxruntime as ort

for line in sys.stdin:
    graph, folder = line.rstrip("\\n").split("\\t")
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    try:
        session = ort.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
        names = [output.name for output in session.get_outputs()]
        outputs = session.run(names, dict(np.load(f"{folder}/inputs.npz")))
    except Exception as error:
        print(repr(error), flush=True)
    else:
        np.savez(f"{folder}/outputs.npz", **dict(zip(names, outputs)))
        print("done", flush=True)
"""


class Failure(Exception):
    """onnxruntime could not load or run a graph, or the emulator ended."""


def why_missing():
    if not (ROOT / ".installed").exists():
        return "the ARM emulator is not set up (make arm-emulator)"
    return None


def python_command(cpu):
    """cortex-a53 has no fp16 arithmetic and no dot product, neoverse-n1 has both, and max has SME."""
    return [
        ROOT / "qemu/bin/qemu-execve-aarch64",
        *("-L", ROOT / "qemu/aarch64-conda-linux-gnu/sysroot"),
        *("-cpu", cpu),
        *("-E", f"LD_LIBRARY_PATH={ROOT / 'python/lib'}"),
        *("-E", f"PYTHONPATH={ROOT / 'packages'}"),
        *("-E", "OPENBLAS_CORETYPE=ARMV8"),
        ROOT / "python/bin/python3.11",
    ]


@contextlib.contextmanager
def processor(cpu):
    """Gives `run(graph, inputs)`, for a file or for bytes. One process serves every call."""
    command = [*python_command(cpu), "-c", _SERVER]
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as process,
    ):

        def run(graph, inputs):
            if isinstance(graph, bytes):
                Path(folder, "model.onnx").write_bytes(graph)
                graph = Path(folder, "model.onnx")
            np.savez(Path(folder, "inputs.npz"), **inputs)
            print(graph, folder, sep="\t", file=process.stdin, flush=True)
            if (answer := process.stdout.readline()) != "done\n":
                raise Failure(answer or f"QEMU ended with status {process.wait()}")
            with np.load(Path(folder, "outputs.npz")) as outputs:
                return dict(outputs)

        yield run
