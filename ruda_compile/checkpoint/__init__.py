"""Saves shards, and loads them on any mesh."""
