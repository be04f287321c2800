"""The HTTP client and its retries, against real servers on the loopback address."""

import math
import time
from email.utils import formatdate

import pytest
from json_server import DRIP, HANG, servers

from rlplug.toolkit import HttpError, Unavailable, request_json, retries, with_retries


@pytest.fixture
def serve():
    with servers() as begin:
        yield begin


def test_it_posts_and_gets_json_with_a_key(serve):
    server = serve(lambda body: {"got": body})
    assert request_json(server.url, {"a": ["é"]}, timeout=math.inf, key="k\n") == {"got": {"a": ["é"]}}
    assert server.key == "Bearer k"
    assert request_json(server.url, timeout=60, parse=False) == '{"got": null}' and server.key is None


@pytest.mark.parametrize(
    ("status", "kind"),
    [
        (200, Unavailable),
        (408, Unavailable),
        (429, Unavailable),
        (503, Unavailable),
        (401, HttpError),
        (404, HttpError),
    ],
)
def test_a_failure_says_whether_it_may_pass_and_quotes_the_server_but_not_the_key(serve, status, kind):
    server = serve(lambda body: (status, {}, b"no good: s3cret"))
    with pytest.raises(kind, match=rf"127\.0\.0\.1:\d+/get_reward answered {status}: no good: \*\*\*") as caught:
        request_json(f"{server.url}?token=s3cret", {}, timeout=60, key="s3cret")
    assert "s3cret" not in str(caught.value)


def test_a_key_that_cannot_be_sent_is_not_shown(serve):
    with pytest.raises(HttpError, match="the key") as caught:
        request_json(serve(lambda body: {}).url, {}, timeout=60, key="s3\ncret")
    assert "cret" not in str(caught.value)


@pytest.mark.parametrize("answer", [HANG, DRIP], ids=["silent", "dripping"])
def test_the_timeout_covers_the_whole_answer(serve, answer):
    with pytest.raises(Unavailable, match=r"did not answer within 0\.2 s") as caught:
        request_json(serve(lambda body: answer).url, {}, timeout=0.2)
    assert caught.value.timed_out


def test_retry_after_is_read_as_seconds_or_as_a_date(serve):
    asked = []
    for header in ("7", formatdate(time.time() + 3600, usegmt=True), "soon"):
        with pytest.raises(Unavailable) as caught:
            request_json(serve(lambda body, header=header: (429, {"Retry-After": header}, b"")).url, {}, timeout=60)
        asked.append(caught.value.retry_after)
    assert asked == [7, pytest.approx(3600, rel=0.1), 0]


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += max(seconds, 1e-9)


def test_waits_double_unless_the_error_asks_for_more_and_the_last_error_is_raised(monkeypatch):
    monkeypatch.setattr(retries, "time", clock := Clock())
    asks, times = [0, 0, 30, 1e9, 0], []

    def attempt(failures):
        times.append(clock.now)
        raise Unavailable(f"failure {failures}", retry_after=asks[failures])

    with pytest.raises(Unavailable, match="failure 4"):
        with_retries(attempt, retries=4, wait=1)
    assert times == pytest.approx([0, 1, 3, 33, 33 + retries.LONGEST_WAIT])


def test_only_what_may_pass_is_tried_again(serve):
    statuses = iter([503, {"ok": 1}, 401])
    server = serve(lambda body: next(statuses))
    assert with_retries(lambda _: request_json(server.url, {}, timeout=60), 5, wait=0) == ({"ok": 1}, 1)
    with pytest.raises(HttpError):
        with_retries(lambda _: request_json(server.url, {}, timeout=60), 5, wait=0)
    assert len(server.bodies) == 3
