"""Fused attention kernels for the CPU."""
