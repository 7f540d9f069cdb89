"""onnxruntime's execution providers: opening sessions on them, and how their kernels round.

`load()` imports each `provider.py`, so those import their passes and emulations only on use.
"""
