"""The worker's side of `Worker`.

Importing rlplug takes most of a second, which a pool of workers would pay many times over. So a worker imports this
folder as a package of its own, without its `__init__.py`. This file and those that it imports therefore use relative
imports, and otherwise only the standard library.
"""

import os
import signal
import subprocess
import sys
from multiprocessing.connection import Connection

from .targets import explain, load_target


def serve(descriptor: int) -> None:
    """The first message makes the object, and the others call it."""
    # Its input closes when the trainer ends, however that happens. A thread could not act on that while C code hangs.
    subprocess.Popen(["/bin/sh", "-c", "read _; kill -KILL 0"])
    os.dup2(os.open(os.devnull, os.O_RDONLY), sys.stdin.fileno())
    connection, held = Connection(descriptor), None
    while True:
        try:
            name, args = connection.recv()
        except (EOFError, ConnectionError):
            os.killpg(0, signal.SIGKILL)
        if name is None:  # An `AsyncWorker` takes the connection over.
            from .concurrent_calls import Server

            Server(connection, held, *args).serve()
        try:
            if held is None:
                held, value = load_target(name)(*args), None
            else:
                value = getattr(held, name)(*args)
            sys.stdout.flush()
            connection.send((value, None))
        except Exception as error:
            sys.stdout.flush()
            connection.send((None, explain(error)))
