"""Notices a cut link between machines, which closes no socket, and ends the process.

No timeout on a call can do that, since a rollout or a reward may take hours. TCP's keep-alive probes can: the other
machine's kernel answers them however busy its processes are.
"""

import os
import select
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rlplug.toolkit.terminal import say

SILENCE_SECONDS = 60
"""A link that carries nothing for so long counts as cut."""
PROBE_SECONDS = 5
NOTICING_SECONDS = 5
"""The time that the main thread gets to meet the failure in a call of its own."""
ENDING_SECONDS = 20
"""The further time that it gets to end the run in order."""


@contextmanager
def keeping_alive() -> Iterator[list[socket.socket]]:
    """Turns keep-alive probes on for the TCP connections that the block opens, since gloo has no option for that.

    Afterwards, the list has a duplicate of each one's socket.
    """
    earlier = _connections()
    for connection in earlier.values():
        connection.close()
    opened: list[socket.socket] = []
    yield opened
    for ends, connection in _connections().items():
        if ends in earlier:
            connection.close()
        else:
            _keep_alive(connection)
            opened.append(connection)


def _connections() -> dict[object, socket.socket]:
    """A duplicate of each of this process's TCP connections, by the addresses of its two ends."""
    found: dict[object, socket.socket] = {}
    for name in os.listdir("/dev/fd"):
        with suppress(OSError):  # It is not a connected socket.
            original = socket.socket(fileno=int(name))
            try:
                if original.family in (socket.AF_INET, socket.AF_INET6) and original.type == socket.SOCK_STREAM:
                    ends = original.getsockname(), original.getpeername()
                    # Not `original.dup()`, which would make the connection blocking for its owner too.
                    found[ends] = socket.socket(fileno=os.dup(int(name)))
            finally:
                original.detach()
    return found


def _keep_alive(connection: socket.socket) -> None:
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    options = {
        "TCP_KEEPIDLE": PROBE_SECONDS,
        "TCP_KEEPALIVE": PROBE_SECONDS,  # macOS's name for the former.
        "TCP_KEEPINTVL": PROBE_SECONDS,
        "TCP_KEEPCNT": SILENCE_SECONDS // PROBE_SECONDS,
        "TCP_USER_TIMEOUT": 1000 * SILENCE_SECONDS,  # While data awaits its acknowledgement, no probes are sent.
    }
    for name, value in options.items():
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)


class LinkWatch:
    """Ends the process once one of the connections fails, also if its main thread is busy or waits in NCCL."""

    def __init__(self, connections: list[socket.socket], message: str) -> None:
        self._message = message
        self._poll = select.poll()
        for connection in connections:
            # An error or a reset is always reported. Only Linux reports that the other process has closed its end.
            self._poll.register(connection, getattr(select, "POLLRDHUP", 0))
        self.is_reported = False
        """Whether the main thread has met the failure, and is ending the run itself."""
        self._stopped = threading.Event()
        threading.Thread(target=self._watch, daemon=True).start()

    def stop(self) -> None:
        self._stopped.set()

    def _watch(self) -> None:
        while not self._poll.poll(0):
            if self._stopped.wait(1):
                return
        if self._stopped.wait(NOTICING_SECONDS):  # At a run's end, another process may also just have been quicker.
            return
        if not self.is_reported:
            say(f"error: {self._message}", "red")
            os.kill(os.getpid(), signal.SIGTERM)
        if not self._stopped.wait(ENDING_SECONDS):
            os._exit(1)
