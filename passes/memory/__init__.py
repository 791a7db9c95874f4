"""Passes that save memory where activation checkpointing is not enough."""
