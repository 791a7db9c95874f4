"""A graph compiler for sharded training."""
