"""Jinja templates for the host program and for each kernel target."""
