"""`rlplug_guard.py PARENT COMMAND...` runs a server, and ends all its processes when it or the process PARENT ends.

It must be started as the leader of a new process group. It watches its parent's id, which works on Linux and macOS and
after SIGKILL. A pipe would not do, since a process that the parent has forked would hold it open.
"""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

GRACE_SECONDS = 5.0
"""The time that the server gets to free its shared memory and its temporary files."""
TRACKER_SECONDS = 0.3


def main(parent: int, command: list[str]) -> None:
    stop = threading.Event()
    signal.signal(signal.SIGTERM, lambda *_: stop.set())
    try:
        server = subprocess.Popen(command)
        while server.poll() is None and os.getppid() == parent and not stop.is_set():
            with suppress(subprocess.TimeoutExpired):
                server.wait(0.1)
        server.terminate()
        with suppress(subprocess.TimeoutExpired):
            print(f"The server's exit status is {server.wait(GRACE_SECONDS)}.", flush=True)
        server.kill()
        # Python's resource tracker outlives this signal, and removes the shared memory of the processes that do not.
        os.killpg(0, signal.SIGTERM)
        time.sleep(TRACKER_SECONDS)
    except OSError as error:
        print(f"{type(error).__name__}: {error}", flush=True)
    finally:
        os.killpg(0, signal.SIGKILL)  # The whole group, with this process.


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
