"""What every stage may use, and the one place for private torch APIs and patches of libraries."""
