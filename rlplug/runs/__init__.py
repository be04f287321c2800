"""The stored format: the run folder, its records and its version."""
