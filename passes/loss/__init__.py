"""Passes that make the loss and the buffers exact, however the batch is split."""
