"""Passes that cut a step into the stages of a pipeline."""
