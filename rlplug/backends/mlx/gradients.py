"""What taking a gradient needs on MLX."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import mlx.core as mx


@contextmanager
def uncompiled() -> Iterator[None]:
    """For as long as a gradient is traced. The functions that it passes through are not compiled in any case.

    Those that it does not pass through would be, such as a frozen block's GELU. In MLX 0.32, `gelu_approx`
    that is first compiled so keeps that input's shape, and from then on gives smaller inputs too large an output.
    """
    mx.disable_compile()
    try:
        yield
    finally:
        if "MLX_DISABLE_COMPILE" not in os.environ:
            mx.enable_compile()
