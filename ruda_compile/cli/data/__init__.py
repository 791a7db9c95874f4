"""Data files, read into records and then into batches."""
