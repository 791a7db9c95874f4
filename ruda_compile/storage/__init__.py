"""Reading and writing weights and checkpoints, piece by piece."""
