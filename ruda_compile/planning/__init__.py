"""Predicts a step's time on a cluster, and searches for the fastest plan that fits."""
