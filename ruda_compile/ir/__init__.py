"""The graph form that every stage shares: sizes, tensor specs, functions and kernel descriptions."""
