"""Reading and writing ONNX files without holding their weights in memory."""

from __future__ import annotations

import os
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from export_model.errors import InputError, refuse_lfs_pointer, require_utf8
from export_model.graph import query as q
from export_model.graph.half_weights import WidenedTensor, narrowed
from export_model.graph.protos import from_proto, to_proto

INLINE_BYTES = 1024
"""Smaller tensors stay in the graph: onnxruntime's shape inference must be able to read them."""
LARGEST_FILE = 2_000_000_000
"""In bytes. Protobuf stops at 2 GiB, and the emulated check needs room for its own nodes."""
_COLUMNS_AT_ONCE = 64
_ANY_SIZE = ("", "?", "*", "-1", "None")


def load_graph(path: Path) -> ir.Model:
    """Open an ONNX file. External weights are checked for place and length, and not read."""
    if not path.is_file():
        raise InputError(f"There is no file {path}.", "Give the path of an ONNX file.")
    require_utf8(path)
    refuse_lfs_pointer(path)
    remedy = "Download or export it again."
    if path.suffix == ".ort":
        raise InputError(
            f"{path} is in onnxruntime's own format, which only onnxruntime reads.",
            "Give the .onnx file that it was converted from.",
        )
    try:
        model = from_proto(onnx.load(path, format="protobuf", load_external_data=False))
    except (DecodeError, ir.serde.SerdeError) as error:
        raise InputError(f"{path} is truncated, or is not an ONNX file.", remedy) from error
    if not model.graph.outputs or not model.opset_imports:
        raise InputError(f"{path} is truncated or empty: it holds no whole graph.", remedy)
    for tensor in external_tensors(model):
        tensor.base_dir = path.absolute().parent
        _check_external(tensor, path)
    for value in q.all_values(model):
        if any(map(_is_placeholder, dims := q.dims(value) or [])):
            value.shape = ir.Shape([None if _is_placeholder(dim) else dim for dim in dims])
    return model


def _is_placeholder(dim: q.Dim) -> bool:
    """Tell whether it stands for any size, so that two axes that have it need not be equal."""
    return dim < 0 if isinstance(dim, int) else dim in _ANY_SIZE


def external_tensors(model: ir.Model) -> list[ir.ExternalTensor]:
    tensors = [value.const_value for value in q.all_values(model)]
    for body in (model.graph, *(function.graph for function in model.functions.values())):
        for node in body.all_nodes():
            tensors += [
                a.value for a in node.attributes.values() if a.type == ir.AttributeType.TENSOR
            ]
    return [tensor for tensor in tensors if isinstance(tensor, ir.ExternalTensor)]


def _check_external(tensor: ir.ExternalTensor, path: Path) -> None:
    location = os.fspath(tensor.location)
    data = (path.parent / location).resolve()
    # A hub cache links the model and its data into one folder of blobs.
    if not any(
        data.is_relative_to(home) for home in (path.parent.resolve(), path.resolve().parent)
    ):
        raise InputError(
            f"The external data of {path}, '{location}', points outside the model's folder.",
            "It was not read. Put the data beside the model and save the model again.",
        )
    if not data.is_file():
        raise InputError(
            f"The external data of {path}, '{location}', is missing.",
            "Copy it into the same folder as the model.",
        )
    needed = (tensor.offset or 0) + tensor.nbytes
    if data.stat().st_size < needed:
        refuse_lfs_pointer(data)
        raise InputError(
            f"The external data '{location}' is truncated: it has {data.stat().st_size:,} bytes, "
            f"and '{tensor.name}' ends at {needed:,}.",
            "Copy or download it again.",
        )


def save_external_data(
    model: ir.Model, path: Path, shared_weights: Path | None = None, *, narrow: bool = False
) -> None:
    """Stream the weights to `path` one at a time, and make the model refer to them there.

    onnx-ir's own writer aligns tensors to 4,096 bytes or not at all. Weights that stay mapped need
    the 64 bytes of a vector register, and no more.

    `shared_weights` is a graph in a subfolder. A weight that it holds too is not written again.
    With `narrow`, an fp32 weight that 16 bits hold exactly is written so: see `WidenedTensor`.
    """
    held = [] if shared_weights is None else external_tensors(load_graph(shared_weights))
    with path.open("wb") as file:
        for value in q.all_values(model):
            tensor = value.const_value
            if not value.is_initializer() or tensor is None or tensor.dtype == ir.DataType.STRING:
                continue
            if tensor.nbytes <= INLINE_BYTES:
                value.const_value = ir.tensor(q.read(tensor).copy(), tensor.dtype, value.name)
                continue
            is_port, dtype = value.is_graph_input() or value.is_graph_output(), tensor.dtype
            if narrow and dtype == q.FLOAT and not is_port:
                tensor = ir.tensor(narrowed(q.read(tensor)))
            if shared_weights is not None and (twin := _twin(tensor, held)) is not None:
                location, offset = f"{shared_weights.parent.name}/{twin.location}", twin.offset
            else:
                file.write(bytes(-file.tell() % 64))
                location, offset = path.name, file.tell()
                is_packed = tensor.dtype.bitwidth < 8
                file.write(tensor.tobytes() if is_packed else _bytes_of(tensor).data)
            stored = ir.ExternalTensor(
                location,
                offset,
                tensor.nbytes,
                tensor.dtype,
                shape=ir.Shape(tensor.shape.numpy()),
                name=q.name_of(value),
                base_dir=path.parent,
            )
            value.const_value = stored if stored.dtype == dtype else WidenedTensor(stored)


def require_fits_one_file(count: int) -> None:
    if count >= LARGEST_FILE:
        raise InputError(
            f"The weights take at least {count / 1e9:.2f} GB, and one ONNX file must be under "
            f"{LARGEST_FILE / 1e9:g} GB.",
            "Drop --single-file, or choose a lower precision.",
        )


def embed(model: ir.Model, weights: Path) -> None:
    """Move the weights that `save_external_data` wrote into the model."""
    require_fits_one_file(weights.stat().st_size + len(serialize(model)))
    for value in q.all_values(model):
        if isinstance(tensor := value.const_value, ir.ExternalTensor):
            value.const_value = ir.tensor(tensor.numpy().copy(), tensor.dtype, value.name)
            tensor.release()
    weights.unlink()


def _bytes_of(tensor: ir.TensorProtocol) -> np.ndarray:
    return contiguous(q.read(tensor)).ravel().view("uint8")


def contiguous(data: np.ndarray) -> np.ndarray:
    """Return the array in C order. A transposed matrix is copied in strips that stay in cache."""
    if data.ndim != 2 or data.strides[1] == data.itemsize:
        return np.asarray(data, order="C")
    copy = np.empty(data.shape, data.dtype)
    for start in range(0, data.shape[1], _COLUMNS_AT_ONCE):
        copy[:, start : start + _COLUMNS_AT_ONCE] = data[:, start : start + _COLUMNS_AT_ONCE]
    return copy


def _twin(tensor: ir.TensorProtocol, held: list[ir.ExternalTensor]) -> ir.ExternalTensor | None:
    alike = [x for x in held if (x.dtype, x.shape) == (tensor.dtype, tensor.shape)]
    if not alike:
        return None
    data = _bytes_of(tensor)
    likely = (x for x in alike if np.array_equal(_bytes_of(x)[-256:], data[-256:]))
    return next((x for x in likely if np.array_equal(_bytes_of(x), data)), None)


def data_folder(model: ir.Model) -> str | None:
    """The folder that the model's external weights are relative to."""
    return next((os.fspath(tensor.base_dir) for tensor in external_tensors(model)), None)


def serialize(model: ir.Model) -> bytes:
    """The graph, with references in place of the weights that `save_external_data` wrote."""
    return to_proto(model).SerializeToString()
