"""Finding the domain: the input shapes and values at which an export is correct.

Tracing follows one path through a model, and records the guards that this path assumed. Traced at
n=8, `x * 2 if n > 32 else x + 1` gives a graph for `x + 1`, and the guard `n <= 32`. Most guards
come from inside PyTorch's ops and do not matter to the ONNX graph, so each one is tested:

1. `suite` collects test cases: the dataset's samples, guard probes that violate a guard (n=33),
   edge-case shapes (n=1, a prime), and value probes (zeros, NaN, large magnitudes).
2. The saved graph is run on every case.
3. `resolver` drops each guard whose probes pass, and keeps the rest. A value probe that fails
   limits the range of its input. The export passes if all the cases inside that domain do.
"""
