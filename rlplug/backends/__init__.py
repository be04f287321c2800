"""Language models on each framework. Only the `torch` and `mlx` subpackages import one."""
