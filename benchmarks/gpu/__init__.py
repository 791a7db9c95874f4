"""Checks and benchmarks that need a GPU."""
