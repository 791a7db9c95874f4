"""`ruda-compile export`."""
