"""Passes that insert and order collectives."""
