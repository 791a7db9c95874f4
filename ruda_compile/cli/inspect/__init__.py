"""`ruda-compile inspect`."""
