"""Real HTTP servers on the loopback address, whose answers a test dictates."""

import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

HANG, DRIP = object(), object()


class _Server(ThreadingHTTPServer):
    request_queue_size = 64


@contextmanager
def servers(usual=None):
    """Gives `serve(answer)`, which starts one.

    `answer(body)` gives JSON, raw bytes, a status, a tuple of a status, headers and bytes, `HANG` or `DRIP`.
    """
    started, over = [], threading.Event()

    def serve(answer=usual):
        class Handler(BaseHTTPRequestHandler):
            def do_POST(self):
                sent = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                server.bodies.append(body := json.loads(sent) if sent else None)
                server.key, reply = self.headers["Authorization"], answer(body)
                if reply is HANG:
                    over.wait()
                    return
                status, headers, content = _spelled_out(reply)
                with suppress(ConnectionError):  # The client has given up.
                    self.send_response(status)
                    for name, value in headers.items():
                        self.send_header(name, value)
                    self.end_headers()
                    self.wfile.write(content)
                    while reply is DRIP and not over.wait(0.01):
                        self.wfile.write(b" ")

            do_GET = do_POST

            def log_message(self, *_):
                pass

        started.append(server := _Server(("127.0.0.1", 0), Handler))
        server.bodies, server.url = [], f"http://127.0.0.1:{server.server_port}/get_reward"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        return server

    try:
        yield serve
    finally:
        over.set()
        for server in started:
            server.shutdown()
            server.server_close()


def _spelled_out(reply):
    if isinstance(reply, tuple):
        return reply
    if isinstance(reply, int):
        return reply, {}, b""
    return 200, {}, b"" if reply is DRIP else reply if isinstance(reply, bytes) else json.dumps(reply).encode()
