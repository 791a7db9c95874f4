"""Turns a module and an objective into a graph."""
