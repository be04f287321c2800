"""The worker's side of `AsyncWorker`. Like `worker_main.py`, it imports only the standard library."""

import asyncio
import contextvars
import ctypes
import inspect
import os
import signal
import sys
import threading
import time
from collections.abc import Awaitable
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import Empty, SimpleQueue
from typing import Any, TypeAlias

from .targets import explain

Message: TypeAlias = tuple[int, str, tuple[Any, ...]]
"""A call's number, its method and its arguments."""
ABANDON = "<abandon>"
STARTED = "started"
IDLE_SECONDS = 0.05


class Abandoned(BaseException):
    """Raised within a call that nobody waits for any more."""


class Server:
    """Coroutines share one event loop, since users' clients bind to one.

    Plain calls take turns on the main thread, where signals and thread-bound connections work. Under "when_idle", those
    that queue get threads once it is only waiting, as for a server. Under "always", each has its own.
    """

    def __init__(self, connection: Connection, held: object, threads: str) -> None:
        self._connection, self._held, self._threads = connection, held, threads
        self._queue: SimpleQueue[Message] = SimpleQueue()
        self._sending = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._in_threads: dict[int, int] = {}
        self._in_loop: dict[int, Any] = {}
        self._on_main: int | None = None
        self._abandoned: set[int] = set()

    def serve(self) -> None:
        for work in (self._receive, self._loop.run_forever, self._spill):
            threading.Thread(target=work, daemon=True).start()
        while True:
            with suppress(Abandoned):
                message = self._queue.get()
                self._on_main = message[0]
                self._run(message)
            self._on_main = None

    def _receive(self) -> None:
        while True:
            try:
                number, method, args = message = self._connection.recv()
            except (EOFError, ConnectionError):
                os.killpg(0, signal.SIGKILL)
            if method == ABANDON:
                self._abandon(*args)
                self._send(number, None, None)
            elif self._threads == "always":
                threading.Thread(target=self._run, args=[message], daemon=True).start()
            else:
                self._queue.put(message)

    def _spill(self) -> None:
        while True:
            call, used = self._on_main, time.process_time()
            time.sleep(IDLE_SECONDS)
            is_idle = self._threads == "when_idle" and time.process_time() - used < IDLE_SECONDS / 5
            with suppress(Empty):
                while call is not None and call == self._on_main and (is_idle or call in self._abandoned):
                    threading.Thread(target=self._run, args=[self._queue.get_nowait()], daemon=True).start()

    def _run(self, message: Message) -> None:
        contextvars.Context().run(self._call, *message)

    def _call(self, number: int, method: str, args: tuple[Any, ...]) -> None:
        if number in self._abandoned:
            return
        self._send(number, STARTED)
        try:
            self._in_threads[number] = threading.get_ident()
            value = getattr(self._held, method)(*args)
        except BaseException as error:  # Also SystemExit, with which argparse and scripts give up.
            self._send(number, None, explain(error))
            return
        finally:
            self._in_threads.pop(number, None)
        if inspect.isawaitable(value):
            self._in_loop[number] = asyncio.run_coroutine_threadsafe(self._finish(number, value), self._loop)
        else:
            self._answer(number, value)

    async def _finish(self, number: int, awaited: Awaitable[Any]) -> None:
        try:
            self._answer(number, await awaited)
        except BaseException as error:
            self._send(number, None, explain(error))
        finally:
            self._in_loop.pop(number, None)

    def _abandon(self, number: int) -> None:
        """That ends a loop in Python. A call that waits within C goes on until the process is replaced."""
        self._abandoned.add(number)
        if (thread := self._in_threads.get(number)) is not None:
            ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(Abandoned))
        if future := self._in_loop.get(number):
            future.cancel()

    def _answer(self, number: int, value: Any) -> None:
        try:
            self._send(number, value, None)
        except Exception as error:  # It cannot be pickled.
            self._send(number, None, explain(error))

    def _send(self, *message: Any) -> None:
        sys.stdout.flush()
        with self._sending:
            self._connection.send(message)
