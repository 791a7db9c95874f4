"""Passes that give each value its sharding, and split the step over the tensor axis."""
