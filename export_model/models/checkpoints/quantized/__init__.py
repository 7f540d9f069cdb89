"""Reading FP8, GPTQ, AWQ and compressed-tensors checkpoints, without their libraries.

The reference is loaded in the same way as the export, so validation cannot see a wrong unpacking.
So every setting and every tensor is either understood or refused.
"""
