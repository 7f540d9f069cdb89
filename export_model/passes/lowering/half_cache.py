"""Take and give a decoder's cache in fp16, where the graph holds it in fp16 anyway.

    Cast(Concat(Cast(past), new))  ->  Concat(past, new)

No value changes. It does not fire unless it can for every layer, because onnxruntime-genai has one
type for the whole cache.
"""

from __future__ import annotations

import onnx_ir as ir

from export_model.graph import decoder
from export_model.graph import query as q
from export_model.graph.builder import replace, retype
from export_model.passes.base import Pass

_SUBJECT = "cache types"


class KeepCacheInFp16(Pass):
    name = "fp16-cache"

    def run(self, model: ir.Model) -> bool:
        pasts = decoder.growing_caches(model)
        readers = [node for past in pasts for node in q.readers(past)]
        writers = list(filter(None, (x.producer() for x in decoder.cache_ports(model))))
        in_fp32 = [node for node in readers if not _casts(node, q.FLOAT, q.FLOAT16)]
        if len(in_fp32) == len(readers):
            return False
        in_fp32 += [node for node in writers if not _widens_for_output(node)]
        if in_fp32:
            return self.declined(_SUBJECT, in_fp32[0], "one layer needs its cache in fp32")
        self.chose(_SUBJECT, readers[0], "fp16")
        for past in pasts:
            retype(past, q.FLOAT16)
        for cast in (*readers, *writers):
            retype(cast.outputs[0], q.FLOAT16)
            replace(cast.outputs[0], q.operand(cast, 0))
        return True


def _casts(node: ir.Node, before: ir.DataType, after: ir.DataType) -> bool:
    is_cast = q.kind(node) == "Cast"
    return is_cast and (q.operand(node, 0).dtype, node.outputs[0].dtype) == (before, after)


def _widens_for_output(node: ir.Node) -> bool:
    return _casts(node, q.FLOAT16, q.FLOAT) and not q.readers(node.outputs[0])
