"""`ruda-compile evaluate`."""
