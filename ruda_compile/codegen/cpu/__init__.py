"""Fused kernels in vectorised, threaded C++."""
