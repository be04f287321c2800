"""Turns running out of memory or disk space into a message that says what to do."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

from rlplug.interfaces.errors import RlplugError, first_line

# The words of torch on a GPU and a CPU, of oneDNN, and of MLX.
NO_MEMORY = re.compile(r"out of memory|can't allocate memory|bad_alloc|malloc\]|Insufficient Memory")
NO_SPACE = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def explain_resource_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in NO_SPACE:
            raise
        raise RlplugError(f"Cannot write the run ({error}). Free some space, and continue with resume=true.") from error
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not NO_MEMORY.search(str(error)):
            raise
        raise RlplugError(
            f"Out of memory ({first_line(error):.200}). For the update, lower trainer.max_tokens or set "
            "backend.gradient_checkpointing=true. For sampling, lower sampler.batch_size or generator.max_new_tokens. "
            "For the weights, set model.lora.rank, model.quantize or backend.shard."
        ) from error
