"""Fused kernels in CUDA C++."""
