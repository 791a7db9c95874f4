"""The hand-written kernels, behind one interface for all targets."""
