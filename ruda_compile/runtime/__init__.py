"""Runs generated programs on torch.distributed ranks."""
