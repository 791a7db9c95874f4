"""Frozen weights that are stored, sharded and gathered in 4 bits."""
