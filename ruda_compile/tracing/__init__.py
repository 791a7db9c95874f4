"""Records torch code that runs on fake tensors as a functional graph."""
