"""Graph rewrites, one per file. `pipeline` fixes their order."""
