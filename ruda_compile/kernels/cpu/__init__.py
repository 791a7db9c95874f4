"""The hand-written kernels of the CPU target."""
