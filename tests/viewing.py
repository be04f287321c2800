"""Starts the viewer and a browser."""

import asyncio
import shutil
import subprocess
import sys
import threading
from contextlib import contextmanager

from aiohttp import web
from playwright.sync_api import sync_playwright

from rlplug.viewer.server import application

OFFLINE = [
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND , EXCLUDE 127.0.0.1",
]


@contextmanager
def viewer(folder, *options, checkout=None):
    """Runs `rlplug view`, and gives its address and its process. `checkout` is a folder with another version of it."""
    command = [sys.executable, "-m", "rlplug", "view", folder, "--port", "0", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, cwd=checkout) as process:
        try:
            yield process.stdout.readline().strip().removesuffix("/"), process
        finally:
            process.terminate()


@contextmanager
def viewer_in_thread(folder):
    """Serves the same pages without the cost of a process, and gives their address."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever)
    thread.start()

    def run(coroutine):
        asyncio.run_coroutine_threadsafe(coroutine, loop).result()

    runner = web.AppRunner(application(folder), access_log=None, shutdown_timeout=1)
    try:
        run(runner.setup())
        run(web.TCPSite(runner, "127.0.0.1", 0).start())
        yield f"http://127.0.0.1:{runner.addresses[0][1]}"
    finally:
        run(runner.cleanup())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


@contextmanager
def chromium(*options):
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    with sync_playwright() as playwright:
        # Without the system's, this needs `playwright install chromium`.
        browser = playwright.chromium.launch(executable_path=program, args=[*OFFLINE, *options])
        yield browser
        browser.close()
