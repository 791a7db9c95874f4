"""Turns graphs and kernel descriptions into source, and source into callable kernels."""
