"""Parts of a decoder, as small graphs."""

import numpy as np
from helpers import parse

from export_model.graph.builder import make_names_unique

F = np.float32


def rotary(shape="b,s,4,16", angles="b,s,1,8", second="f", halves=None, joined="n, low", **w):
    halves = halves or "low = Slice(x, zero, half, last)  high = Slice(x, half, end, last)"
    text = f"""(float[{shape}] x, float[{angles}] f, float[{angles}] g) => (float[{shape}] y) {{
        t = Concat<axis=-1>(f, {second})  c0 = Cos(t)  s0 = Sin(t)  c = Mul(c0, k)  s = Mul(k, s0)
        {halves}  n = Neg(high)  swapped = Concat<axis=3>({joined})
        plain = Mul(x, c)  turned = Mul(s, swapped)  y = Add(plain, turned) }}"""
    return parse(text, **{"zero": [0], "half": [8], "end": [99], "last": [-1], "k": F(1.3)} | w)


def cached(size=8, mask="bool[b,1,s,t]", scale=0.3, repeats="2,2", extra=""):
    def side(x):
        axis = 2 if repeats == "2,2" else 1
        return f"""
            "present.{x}" = Concat<axis=-2>("past_key_values.{x}", {x})
            u{x} = Unsqueeze("present.{x}", {"two" if axis == 2 else "one"})
            e{x} = Expand(u{x}, wide{axis})  r{x} = Reshape(e{x}, merged)
            t{x} = Transpose<perm=[0,2,1,3]>(r{x})"""

    def each(template):
        return ", ".join(template.format(x=x) for x in "kv")

    text = f"""(float[b,s,4,{size}] q, {each(f"float[b,2,s,{size}] {{x}}")}, {mask} m,
        {each(f'float[b,2,p,{size}] "past_key_values.{{x}}"')})
        => (float[b,s,4,{size}] y, {each(f'float[b,2,t,{size}] "present.{{x}}"')})
        <{each(f"float[b,2,{1},t,{size}] u{{x}}" if repeats == "2,2" else f"float[b,1,2,t,{size}] u{{x}}")},
         {each(f"float[b,2,2,t,{size}] e{{x}}")}, {each(f"float[b,4,t,{size}] r{{x}}")}>
        {{ {side("k")} {side("v")} {extra} y = export_model.WholeAttention<scale={scale}>(q, tk, tv, m) }}"""
    wide = {"wide2": [1, 1, 2, 1, 1], "wide1": [1, 2, 1, 1, 1]}
    model = parse(text, one=[1], two=[2], merged=[0, 4, -1, size], **wide)
    make_names_unique(model)
    return model


def head(last="p = MatMul(h, w)  a = Add(p, bias)  logits = Tanh(a)", more=""):
    text = f"""(float[b,s,8] x, int64[b,t] attention_mask, float[b,2] "past_key_values.0")
        => (float[b,s,20] logits, float[b,2] "present.0" {more})
        {{ "present.0" = Neg("past_key_values.0")  h = CumSum(x, one)  {last} }}"""
    return parse(text, w=(8, 20), bias=(20,), one=np.int64(1))
