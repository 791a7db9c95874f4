"""peft's adapters: their settings, first values, files and merging."""
