"""Reference modules that transformers does not have. They are plain PyTorch, and know nothing of ranks."""
