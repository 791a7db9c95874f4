"""Checks batches, and finds the documents in packed ones."""
