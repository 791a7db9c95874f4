"""Subclasses of transformers' Trainer and of TRL's trainers that run on a compiled program."""
