"""The commands that isolate a Python process: bubblewrap on Linux, and sandbox-exec on macOS."""

import errno
import json
import os
import platform
import site
import struct
import sys
from pathlib import Path

from rlplug import RlplugError

PROGRAM = "program.py"
_CLONE_THREAD = 0x10000
_SYSCALLS = {
    "x86_64": {"audit": 0xC000003E, "clone": 56, "clone3": 435, "refused": (57, 58, 319, 29)},
    "aarch64": {"audit": 0xC00000B7, "clone": 220, "clone3": 435, "refused": (279, 194)},
}
"""Refused are fork and vfork where they exist, and memfd_create and shmget, whose memory no limit counts."""


def interpreter() -> Path:
    """The one behind any virtual environment."""
    return Path(sys.executable).resolve()


def packages() -> list[str]:
    return [os.path.realpath(folder) for folder in site.getsitepackages() if os.path.isdir(folder)]


def _readable() -> list[str]:
    """Python's own folders, and not its whole prefix, which may be the home folder."""
    own = (os.path.join(sys.base_prefix, name) for name in ("lib", "lib64"))
    return [str(interpreter()), *(os.path.realpath(folder) for folder in own if os.path.isdir(folder)), *packages()]


def bubblewrap(folder: Path, scratch_mb: int, filter_descriptor: int) -> list[str]:
    """The program is /sandbox/program.py, and /tmp is in memory.

    It starts in a folder within /tmp, which itself is not empty if Python is installed there.
    """
    command = ["bwrap", "--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += ["--proc", "/proc", "--dev", "/dev", "--size", str(scratch_mb * 2**20), "--tmpfs", "/tmp"]
    for place in ("/usr", "/lib", "/lib64", "/etc/ld.so.cache", "/etc/alternatives"):
        command += (
            ["--symlink", os.readlink(place), place] if os.path.islink(place) else ["--ro-bind-try", place, place]
        )
    for place in _readable():
        command += ["--ro-bind", place, place]
    command += ["--ro-bind", str(folder), "/sandbox", "--dir", "/tmp/.scratch", "--chdir", "/tmp/.scratch"]
    command += [word for place in ("/proc", "/dev", "/") for word in ("--remount-ro", place)]
    return [*command, "--seccomp", str(filter_descriptor)]


def one_process_filter() -> bytes:
    """A seccomp program that allows threads and no further process. RLIMIT_NPROC would not bind root."""
    if (calls := _SYSCALLS.get(platform.machine())) is None:
        raise RlplugError(f"The sandbox knows x86_64 and aarch64, and this machine is {platform.machine()}.")
    load, if_equal, if_at_least, if_set, give = 0x20, 0x15, 0x35, 0x45, 0x06
    allow, refuse, unknown = 0x7FFF0000, 0x50000 | errno.EPERM, 0x50000 | errno.ENOSYS
    # Each step is an operation, how many steps to skip if it holds and if not, and its operand.
    steps = [(load, 0, 0, 4), (if_equal, 1, 0, calls["audit"]), (give, 0, 0, refuse)]
    steps += [(load, 0, 0, 0), (if_at_least, 0, 1, 0x40000000), (give, 0, 0, refuse)]  # The x32 calls.
    for number in calls["refused"]:  # type: ignore[attr-defined]
        steps += [(if_equal, 0, 1, number), (give, 0, 0, refuse)]
    steps += [(if_equal, 0, 1, calls["clone3"]), (give, 0, 0, unknown)]  # Its flags are out of sight. libc falls back.
    steps += [(if_equal, 0, 3, calls["clone"]), (load, 0, 0, 16), (if_set, 1, 0, _CLONE_THREAD), (give, 0, 0, refuse)]
    return b"".join(struct.pack("HBBI", *step) for step in [*steps, (give, 0, 0, allow)])


def sandbox_exec(folder: Path, scratch: Path) -> list[str]:
    """All that the profile does not name is denied, such as the network and forking."""
    system = ("/usr/lib", "/usr/share", "/System", "/Library/Apple", "/private/var/db/dyld", "/opt/homebrew/Cellar")
    framework = [os.path.realpath(sys.base_prefix)] if sys.base_prefix != os.path.expanduser("~") else []

    def within(places: list[str]) -> str:
        return " ".join(f"(subpath {json.dumps(place, ensure_ascii=False)})" for place in places)

    devices = '(literal "/dev/null") (literal "/dev/urandom") (literal "/dev/random")'
    rules = [
        "(version 1) (deny default) (allow sysctl-read) (allow file-read-metadata)",
        f"(allow process-exec {within([str(interpreter()), *framework])})",
        f'(allow file-read* (literal "/") {devices} {within([*system, *framework, *_readable(), str(folder)])})',
        f'(allow file-read* file-write* (literal "/dev/null") {within([str(scratch)])})',
    ]
    return ["sandbox-exec", "-p", " ".join(rules)]
