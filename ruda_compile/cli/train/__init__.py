"""`ruda-compile train`."""
