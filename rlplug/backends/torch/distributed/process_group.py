"""The processes that torchrun starts. The first runs the components, and has all of them compute by calling methods."""

import atexit
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist

from rlplug.interfaces.errors import RlplugError, first_line


class ProcessGroup:
    """`rank` does this process's share. Arguments and results are pickled, so large tensors go by collectives."""

    def __init__(self, rank: Any, device: torch.device) -> None:
        self._rank, self._device = rank, device
        _connect(device)
        self._thread = threading.current_thread()
        self.size, self.is_first = dist.get_world_size(), dist.get_rank() == 0
        self.broken = False
        """A call failed, so the processes may no longer be at the same point."""
        atexit.unregister(_disconnect)

    def call(self, method: str, *shared: Any, each: Sequence[Any] | None = None) -> list[Any]:
        """Every rank's result. Each gets the shared arguments, and then its own item of `each`."""
        own = [()] * self.size if each is None else [(item,) for item in each]
        return self._exchange([(method, (*shared, *arguments)) for arguments in own]) or []

    def shut_down(self) -> None:
        if not self.broken:
            self._exchange([None] * self.size)

    def serve(self) -> None:
        while self._exchange(None) is not None:
            pass

    def _exchange(self, orders: list[Any] | None) -> list[Any] | None:
        if threading.current_thread() is not self._thread:
            raise RlplugError("A component used a model while it selected turns. Set trainer.overlap=false.")
        self.broken = True
        received: list[Any] = [None]
        results: list[Any] = [None] * self.size
        with _naming_losses():
            dist.scatter_object_list(received, orders, src=0, group=_connect(self._device))
            if order := received[0]:
                result = getattr(self._rank, order[0])(*order[1])
                dist.gather_object(result, results if self.is_first else None, dst=0, group=_connect(self._device))
        self.broken = False
        if not order:  # Only after an orderly end. Otherwise NCCL would wait there for the others.
            atexit.register(_disconnect)
        return results if order else None


@cache
def _connect(device: torch.device) -> Any:
    """The group that carries method calls."""
    if device.type == "mps":
        raise RlplugError("torch cannot spread work over MPS. Run one process, without torchrun.")
    if device.type == "cuda":
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    # The others wait here for as long as rewards and sampling servers take. A process that ends closes its socket.
    return dist.new_group(backend="gloo", timeout=timedelta(days=7))


def _disconnect() -> None:
    # A group's threads end with its last reference. One that frees a tensor while Python shuts down aborts the process.
    _connect.cache_clear()
    dist.destroy_process_group()


@contextmanager
def _naming_losses() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error):
            raise
        cause = first_line(error).rpartition("] ")[2].partition(". ")[0]
        raise RlplugError(
            f"Process {dist.get_rank()} lost another process of the run ({cause}). torchrun reports which, and why. "
            "Continue with resume=true."
        ) from error
