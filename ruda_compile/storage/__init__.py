"""Reads and writes files of weights, a range at a time."""
