"""Remote calls among the processes that torchrun starts: rank 0 names a method, and every rank runs it."""

import atexit
import os
import socket
import threading
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from datetime import timedelta
from functools import cache
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.rendezvous import rendezvous

from rlplug.backends.torch.distributed.links import LinkWatch, keeping_alive
from rlplug.backends.torch.distributed.machines import interface_to_others, several_machines
from rlplug.backends.torch.engine import find_device
from rlplug.interfaces.errors import RlplugError, first_line

JOIN_TIMEOUT = timedelta(minutes=10)
CALL_TIMEOUT = timedelta(days=7)
"""The other ranks wait while rank 0 runs rewards or calls a server. A lost process is noticed by its sockets."""
COLLECTIVE_TIMEOUT = timedelta(hours=2)
"""Within a call, ranks may wait while another reads or writes a whole model. NCCL's default is ten minutes."""


class ProcessGroup:
    """Calls methods of each process's `Rank` object. Arguments and results are pickled, so keep them small."""

    def __init__(self, device: str) -> None:
        """`device` is the option `backend.device`. Rank 0's holds for all."""
        self.rank: Any = None
        """Whose methods are called."""
        joined = _join(device)
        self._device = device
        self._thread = threading.current_thread()
        self.size = dist.get_world_size()
        self.is_first = dist.get_rank() == 0
        self.broken = False
        """Whether a call has failed, so that the ranks may no longer be at the same point."""
        self._watch = LinkWatch(joined.connections, _lost("its connection has failed")) if several_machines() else None
        atexit.unregister(_disconnect)  # An earlier run in this process may have registered it. See `_exchange`.

    @property
    def on_host(self) -> Any:
        """The gloo group that carries the calls. Only `_join` holds it, so that `_disconnect` can end it."""
        return _join(self._device).group

    def first_ranks(self, value: Any) -> Any:
        """Rank 0's `value`. All ranks call this, before they serve."""
        values = [value]
        with self._explaining_a_lost_rank():
            dist.broadcast_object_list(values, src=0, group=self.on_host)
        return values[0]

    def call(self, method: str, *shared: Any, each: Sequence[Any] | None = None) -> list[Any]:
        """Returns every rank's result. Each gets the `shared` arguments, and then its own item of `each`."""
        calls = [(method, shared)] * self.size
        if each is not None:
            calls = [(method, (*shared, item)) for item in each]
        results = self._exchange(calls)
        assert results is not None
        return results

    def shut_down(self) -> None:
        """Makes `serve` return on the other ranks."""
        if not self.broken:
            self._exchange([None] * self.size)  # A call of None means "shut down".

    def serve(self) -> None:
        """On a rank other than 0, runs calls until the group shuts down."""
        while self._exchange(calls=None) is not None:
            pass

    def _exchange(self, calls: list[Any] | None) -> list[Any] | None:
        """Scatters rank 0's `calls`, runs this rank's, and gathers the results. Returns None on shutting down."""
        # Calls from a second thread, as in an asynchronous run, would interleave with those of the first.
        if threading.current_thread() is not self._thread:
            raise RlplugError(
                "Under torchrun, a component cannot use a model while the run samples ahead. "
                "Set trainer.max_lag=0 and trainer.overlap=false."
            )
        if self.broken:  # The other ranks would take this call for a part of the last one.
            raise RlplugError("The other processes of the run can no longer be called.")
        self.broken = True  # Until the call has completed.
        received: list[Any] = [None]
        results: list[Any] = [None] * self.size
        with self._explaining_a_lost_rank():
            dist.scatter_object_list(received, calls, src=0, group=self.on_host)
            (call,) = received
            if call is not None:
                method, arguments = call
                result = getattr(self.rank, method)(*arguments)
                dist.gather_object(result, results if self.is_first else None, dst=0, group=self.on_host)
        self.broken = False
        if call is None:
            if self._watch:
                self._watch.stop()
            # The process disconnects only after an orderly end. After a failure, NCCL would hang waiting for the rest.
            atexit.register(_disconnect)
            return None
        return results

    @contextmanager
    def _explaining_a_lost_rank(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "gloo" not in str(error):
                raise
            if self._watch:
                self._watch.is_reported = True
            message = first_line(error).partition("] ")[2] or first_line(error)  # After gloo's "[file:line]".
            raise RlplugError(_lost(cause=message.partition(". ")[0])) from error


def _lost(cause: str) -> str:
    advice = "torchrun reports which, and why."
    if several_machines():
        advice = "Either the link between the machines is cut, or that process has ended and its torchrun reports why."
    return f"Process {dist.get_rank()} lost another process of the run ({cause}). {advice} Continue with resume=true."


@dataclass(frozen=True)
class _Joined:
    group: Any
    """A second process group, which carries the calls."""
    connections: list[socket.socket]
    """gloo's connections to the other ranks, if there are several machines."""


@cache
def _join(device_name: str) -> _Joined:
    """Joins the default process group, once."""
    if os.environ["RANK"] == "0" and find_device(device_name).type == "mps":
        raise RlplugError("torch cannot spread work over MPS. Run one process, without torchrun.")
    try:
        store, rank, size = next(rendezvous("env://", timeout=JOIN_TIMEOUT))
        # torchrun's store outlives the processes that it restarts.
        prefix = f"rlplug/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
        store = dist.PrefixStore(prefix, store)  # type: ignore[attr-defined]
        interface = interface_to_others(store, rank, size)
        if rank == 0:
            store.set("device", device_name)
        device = find_device(store.get("device").decode())
    except (dist.DistError, OSError) as error:
        raise RlplugError(
            f"Not all processes have joined the run ({first_line(error):.200}). See the other machines' logs, and "
            "check that all reach torchrun's --master-addr."
        ) from error
    if device.type == "cuda":
        torch.cuda.set_device(device)
    os.environ["GLOO_SOCKET_IFNAME"] = interface
    watched: AbstractContextManager[list[socket.socket]] = keeping_alive() if several_machines() else nullcontext([])
    with watched as connections:
        backend = "nccl" if device.type == "cuda" else "gloo"
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=COLLECTIVE_TIMEOUT)
        group = dist.new_group(backend="gloo", timeout=CALL_TIMEOUT)
    return _Joined(group, connections)


def _disconnect() -> None:
    # Dropping the cached group ends its threads now. A thread that frees a tensor during Python's shutdown aborts.
    _join.cache_clear()
    dist.destroy_process_group()
