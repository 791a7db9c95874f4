"""Passes that replace a written-out pattern with one operator."""
