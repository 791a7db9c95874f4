"""`ruda-compile verify`."""
