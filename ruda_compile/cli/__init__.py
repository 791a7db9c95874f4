"""The `ruda-compile` command."""
