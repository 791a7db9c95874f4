"""Runs the plans that it is handed on shards."""
