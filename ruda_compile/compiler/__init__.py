"""Runs the stages for each kind of batch, and caches the plans. It never communicates."""
