"""The hand-written kernels of the Triton and CUDA targets."""
