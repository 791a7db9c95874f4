"""Detects a failed, dead or stalled rank."""
