"""Passes that make and trim the backward."""
