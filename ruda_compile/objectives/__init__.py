"""The built-in losses, and pooling."""
