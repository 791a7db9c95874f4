"""Renders, builds, caches, tunes and launches kernel source for each target."""
