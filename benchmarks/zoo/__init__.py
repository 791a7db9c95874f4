"""Checks every language-model architecture that transformers lists against eager, on two ranks."""
