"""What test_machines.py runs on each rank of two machines: `on_machines.py FUNCTION ARGUMENTS...`."""

import ctypes
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import on_processes
from helpers import Echo

import rlplug
from rlplug import cli


def train(disk, *toy):
    sharded = *toy, "backend.shard=true"
    on_processes.train(disk, "refill", "two", *sharded)
    on_processes.train(disk, "refill", "for-one", *sharded, "+trainer.steps=2")
    for shard in ("false", "true"):
        on_processes.train(disk, "refill", f"from-one-{shard}", *toy, f"backend.shard={shard}", "resume=true")
    on_processes.train(disk, "refill", "adapted", *sharded, *adapter_options(disk))


def adapter_options(disk):
    return f"model.adapter={disk}/adapter", f"model.reference={disk}/other", "loss.kl.coef=0.1"


def wait_for_the_cut():
    Path("waiting").touch()
    while not Path("cut").exists():
        time.sleep(0.1)


@dataclass
class Stalling(rlplug.Tracker):
    """Keeps Python's lock for longer than a link may be silent, after step 1. After step 2, it never returns."""

    @rlplug.hookimpl
    def rlplug_step_end(self, runtime):
        from rlplug.backends.torch.distributed.links import SILENCE_SECONDS

        if runtime.step == 1:
            ctypes.PyDLL(None).sleep(SILENCE_SECONDS + 15)
        if runtime.step == 2:
            wait_for_the_cut()
            time.sleep(3600)


@dataclass
class Pausing(rlplug.Tracker):
    @rlplug.hookimpl
    def rlplug_step_end(self, runtime):
        if runtime.step == 2:
            wait_for_the_cut()


@dataclass
class Noisy(Echo):
    noise: float = 0.5


def command(*arguments):
    sys.exit(cli.main(["train", *arguments]))


def cut_in_second_save(*arguments):
    from rlplug.backends.torch.distributed import shard_files

    def save_and_wait(tensors, file, *more):
        save_file(tensors, file, *more)
        if file.parent.name == "optimizer" and Path("run/checkpoints/step-000001").exists():
            wait_for_the_cut()

    save_file = shard_files.save_file
    with patch.object(shard_files, "save_file", save_and_wait):
        command(*arguments)


if __name__ == "__main__":
    import on_machines  # A resumed run knows its components by their module's name.

    getattr(on_machines, sys.argv[1])(*sys.argv[2:])
