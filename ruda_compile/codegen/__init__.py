"""Generates fused kernels and the host program."""
