"""Runs a frozen vision tower once for each image over all ranks, although one rank samples it and another trains."""

from collections import Counter
from typing import Any

import torch.distributed as dist
from torch import Tensor

from rlplug.backends.torch.vision import Features, Vision
from rlplug.interfaces.images import Image


def share_features(vision: Vision, needs: list[list[str]], group: Any) -> None:
    """Fills each rank's cache for the images that it `needs`, by their hashes. All ranks call this.

    `group` is a gloo process group, since the caches are on the host.
    """
    rank, cache = dist.get_rank(), vision.tower.cache
    users: dict[str, list[int]] = {}
    for user, hashes in enumerate(needs):
        for digest in hashes:
            users.setdefault(digest, []).append(user)
    held: list[Any] = [None] * len(needs)
    dist.all_gather_object(held, {digest for digest in users if digest in cache}, group)

    sources = _sources(users, held)
    for digest, source in sources.items():  # First, so that the towers all run at the same time.
        if source == rank and digest not in held[rank]:
            vision.features(Image.with_hash(digest))
    for digest, source in sources.items():
        for user in users[digest]:
            if user == source or digest in held[user]:
                continue
            if rank == source:
                features = vision.features(Image.with_hash(digest)).mapped(Tensor.cpu)
                dist.send_object_list([features], user, group)
            elif rank == user:
                cache.put(Image.with_hash(digest), _receive(source, group))


def _sources(users: dict[str, list[int]], held: list[set[str]]) -> dict[str, int]:
    """For each image, a rank that has its features, or else the one among its users that has the fewest to compute."""
    sources = {}
    to_compute: Counter[int] = Counter()
    for digest, its_users in users.items():
        holders = [rank for rank, hashes in enumerate(held) if digest in hashes]
        if holders:
            sources[digest] = holders[0]
        else:
            sources[digest] = min(its_users, key=to_compute.__getitem__)
            to_compute[sources[digest]] += 1
    return sources


def _receive(source: int, group: Any) -> Features:
    received: list[Any] = [None]
    dist.recv_object_list(received, source, group)
    features: Features = received[0]
    return features
