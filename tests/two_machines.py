"""Two machines on this one: network namespaces joined by a veth pair, each with its own disk and host name.

Both have their disk at the same path. The first one's is also the test's own, and the second one's lies elsewhere.
"""

import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from uuid import uuid4

import psutil
import pytest

ADDRESSES = {"first": "10.0.0.1", "second": "10.0.0.2"}
BOOT = """
set -e
hostname "$NAME"
mount --bind "$ROOT/$NAME.hosts" /etc/hosts
if [ "$NAME" = second ]; then mount --bind "$ROOT/second_disk" "$ROOT/disk"; fi
mount -t tmpfs none "$ROOT/second_disk"
cd "$ROOT/disk"
exec "$@"
"""


@dataclass
class Machines:
    root: Path
    namespaces: dict[str, str]

    @property
    def disk(self):
        return self.root / "disk"

    @property
    def second_disk(self):
        return self.root / "second_disk"

    def command(self, name, *program):
        inside = {"NAME": name, "ROOT": self.root, "TMPDIR": self.disk / "tmp", "RLPLUG_CACHE": self.disk / "cache"}
        variables = [f"{key}={value}" for key, value in inside.items()]
        entering = ["ip", "netns", "exec", self.namespaces[name], "unshare", "--uts", "--mount"]
        return [*entering, "env", "-u", "GLOO_SOCKET_IFNAME", *variables, "sh", "-c", BOOT, "sh", *map(str, program)]

    @contextmanager
    def torchrun(self, ranks, *arguments):
        """Starts so many ranks on each machine as the manual does, and gives the two torchruns."""
        with ExitStack() as stack:
            started = []
            for number, name in enumerate(ADDRESSES):
                options = "--nnodes", 2, "--node-rank", number, "--nproc-per-node", ranks, "--master-addr", "first"
                command = self.command(name, sys.executable, "-m", "torch.distributed.run", *options, *arguments)
                log = stack.enter_context((self.root / f"{name}.log").open("w"))
                started.append(stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log)))
                stack.callback(_end, started[-1])
            yield started

    def finish(self, started):
        """Waits until both torchruns have succeeded, or one has failed."""
        while (statuses := [each.poll() for each in started]) != [0, 0]:
            assert not any(statuses), "\n".join(log[-6000:] for log in self.logs())
            time.sleep(0.1)

    def logs(self):
        return [(self.root / f"{name}.log").read_text() for name in ADDRESSES]

    def cut_link(self):
        """Packets are dropped, and neither side is told."""
        _run("ip", "-n", self.namespaces["second"], "link", "set", "eth0", "down")

    def processes(self):
        return [pid for each in self.namespaces.values() for pid in _run("ip", "netns", "pids", each).split()]


@contextmanager
def two_machines(root):
    machines = Machines(root, {name: f"rlplug-{name}-{uuid4().hex[:8]}" for name in ADDRESSES})
    for disk in (machines.disk, machines.second_disk):
        (disk / "tmp").mkdir(parents=True)
    for name in ADDRESSES:
        known = ADDRESSES | {name: "127.0.1.1", "localhost": "127.0.0.1"}  # As on Debian.
        (root / f"{name}.hosts").write_text("".join(f"{address} {host}\n" for host, address in known.items()))
    with ExitStack() as stack:
        try:
            for namespace in machines.namespaces.values():
                _run("ip", "netns", "add", namespace)
                stack.callback(_run, "ip", "netns", "delete", namespace)
            first, second = machines.namespaces.values()
            _run("ip", "-n", first, "link", "add", "eth0", "type", "veth", "peer", "name", "eth0", "netns", second)
            for name, namespace in machines.namespaces.items():
                _run("ip", "-n", namespace, "address", "add", f"{ADDRESSES[name]}/24", "dev", "eth0")
                for interface in ("lo", "eth0"):
                    _run("ip", "-n", namespace, "link", "set", interface, "up")
            _run(*machines.command("second", "true"))
        except (FileNotFoundError, subprocess.CalledProcessError) as error:
            reason = getattr(error, "stderr", None) or error
            pytest.skip(f"Two machines need Linux, iproute2 and the right to make namespaces: {reason}")
        yield machines


def _run(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def _end(torchrun):
    if torchrun.poll() is None:
        for process in [*psutil.Process(torchrun.pid).children(recursive=True), torchrun]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
