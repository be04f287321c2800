"""`backend=null_rank:FirstOfEight`: one rank of a sharded run, with its share of the weights and all of the work.

The null runtime has no NCCL. FSDP's collectives go to torch's fake process group, and still allocate their buffers.
"""

import os
from contextlib import contextmanager
from dataclasses import dataclass

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from rlplug.backends.torch.distributed.data_parallel import DistributedEngine
from rlplug.backends.torch.distributed.rank import Rank
from rlplug.backends.torch.engine import TorchEngine
from rlplug.backends.torch.plugin import Torch

RANKS = 8


class OnlyCaller:
    """A `ProcessGroup` whose calls reach no other rank."""

    size, is_first, broken, rank = 1, True, False, None

    def call(self, method, *shared, each=()):
        return [getattr(self.rank, method)(*shared, *each)]


@dataclass(kw_only=True)
class FirstOfEight(Torch):
    shard: bool = True

    @contextmanager
    def processes(self):
        os.environ.update(WORLD_SIZE=str(RANKS), LOCAL_WORLD_SIZE=str(RANKS))
        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
        group = OnlyCaller()
        group.rank = Rank(TorchEngine(self), group)
        self.engine = DistributedEngine(self, group, group.rank)
        yield True
