"""`rlplug view FOLDER`: serves the pages of `rlplug.viewer` on the loopback interface."""

import argparse
import socket
from collections.abc import Sequence
from pathlib import Path

from aiohttp import web

from rlplug.interfaces.errors import RlplugError
from rlplug.toolkit.paths import existing_path
from rlplug.toolkit.terminal import say
from rlplug.transcripts.tokens import FILE, tokenizer_file
from rlplug.viewer.library import ViewedFolder
from rlplug.viewer.server import application

PORT = 8340


def main(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="rlplug view", description="Serves curves and rollouts, on this machine only."
    )
    parser.add_argument("folder", metavar="FOLDER", help="a run, a sweep, or a folder that holds them")
    parser.add_argument("--port", type=int, metavar="N", help=f"by default {PORT}, or any free one if that is taken")
    parser.add_argument(
        "--tokenizer",
        metavar="MODEL",
        help="a folder or a cached hub name, for runs whose model is elsewhere",
    )
    options = parser.parse_args(arguments)
    folder = existing_path(options.folder, "FOLDER")
    if not folder.is_dir():
        raise RlplugError(f"{folder} is a file. Give the folder of a run or a sweep.")
    if options.tokenizer and not tokenizer_file(options.tokenizer, Path()):
        raise RlplugError(f"--tokenizer: '{options.tokenizer}' has no {FILE} on this machine. Give a model's folder.")
    app = application(folder, options.tokenizer)
    listener = _listen(options.port)
    print(f"http://127.0.0.1:{listener.getsockname()[1]}/", flush=True)
    if not ViewedFolder(folder).names():
        say(f"{folder} holds no run yet.")
    say("Ctrl-C stops the viewer.")
    web.run_app(app, sock=listener, print=None, access_log=None, shutdown_timeout=1)


def _listen(port: int | None) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", PORT if port is None else port))
    except (OSError, OverflowError) as error:
        if port is None:
            return _listen(0)  # The system picks a free port.
        raise RlplugError(f"Cannot listen on port {port} ({error}). Choose another --port.") from error
