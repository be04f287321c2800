from memory_helpers import load, run  # noqa: F401
