"""`ruda-compile doctor`."""
