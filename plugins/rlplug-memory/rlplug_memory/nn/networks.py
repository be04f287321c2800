"""The Reactive Transformer as rlplug's policy and critic."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from rlplug import Floats, Network, Request, RlplugError, Turn
from rlplug_memory.memory import Context
from rlplug_memory.nn.decoding import decode
from rlplug_memory.nn.transformer import ReactiveTransformer, Shape, ValueEncoder, padded
from rlplug_memory.vocabulary import Vocabulary

MEMORY_WEIGHTS = ("memory_attention", "cross_attention", "cross_norm")


class PolicyNetwork(Network):
    module: ReactiveTransformer

    def __init__(self, shape: Shape, vocabulary: Vocabulary, device: torch.device) -> None:
        self.module, self.vocabulary, self.device = ReactiveTransformer(shape).to(device), vocabulary, device
        self.vocabulary_size = shape.tokens

    def replay(self, contexts: Sequence[Context]) -> Tensor:
        """Each context's memory, written afresh from its stored start. Nothing else trains the writing weights.

        The contexts form a tree, in which a write that several share is computed once.
        """
        starts = {context["initial"].tobytes(): context["initial"] for context in contexts}
        numbers = {key: number for number, key in enumerate(starts)}
        nodes = [numbers[context["initial"].tobytes()] for context in contexts]
        memories = torch.as_tensor(np.stack(list(starts.values())), device=self.device)
        for depth in range(max(len(context["written"]) for context in contexts)):
            writes: dict[tuple[int, tuple[int, ...]], int] = {}
            for row, context in enumerate(contexts):
                if depth < len(context["written"]):
                    write = nodes[row], tuple(context["written"][depth])
                    nodes[row] = writes.setdefault(write, len(memories) + len(writes))
            before = self._rows(memories, [node for node, _ in writes])
            after = self.module.write(before, *padded([ids for _, ids in writes], self.device))
            memories = torch.cat([memories, after])
        return self._rows(memories, nodes)

    def forward(self, turns: Sequence[Turn]) -> dict[str, Tensor]:
        # The state at a token predicts the next one, so the last is left out, and each row ends with its predictors.
        ids, real = padded([turn.prompt_ids + turn.ids[:-1] for turn in turns], self.device)
        targets, sampled = padded([turn.ids for turn in turns], self.device)
        states = self.module.read(self.replay([turn.context for turn in turns]), ids, real)
        temperatures = [[turn.sampling.logprob_temperature] for turn in turns for _ in turn.ids]
        logits = self.module.head(states[:, -targets.shape[1] :][sampled])
        logprobs = (logits / torch.tensor(temperatures, device=self.device)).log_softmax(-1)
        return {
            "logprobs": logprobs.gather(1, targets[sampled][:, None])[:, 0],
            "entropy": -(logprobs.exp() * logprobs).sum(-1),
        }

    @torch.no_grad()
    def sample(self, requests: Sequence[Request]) -> list[Turn]:
        return decode(self.module, self.replay([request.context for request in requests]), requests, self.vocabulary)

    def split(self, turns: Sequence[Turn], max_tokens: int) -> list[list[Turn]]:
        """In the order given, so that an episode's turns share their writes. The writes count towards the budget."""
        batches: list[list[Turn]] = []
        used = 0
        for turn in turns:
            own, writes = len(turn.prompt_ids) + len(turn.ids), [len(ids) for ids in turn.context["written"]]
            follows_parent = bool(batches) and batches[-1][-1] is turn.parent
            used += own + (writes[-1] if follows_parent else sum(writes))
            # A selector's buffer may hold turns from before the memory was resized.
            if not batches or used > max_tokens or _slots(turn) != _slots(batches[-1][0]):
                batches.append([])
                used = own + sum(writes)
            batches[-1].append(turn)
        return batches

    @torch.no_grad()
    def memories(self, contexts: Sequence[Context]) -> Floats:
        return self.replay(contexts).cpu().numpy()

    def train_only_memory(self, only: bool) -> None:
        """Freezes, or thaws, all but memory attention and cross-attention."""
        for name, weight in self.module.named_parameters():
            weight.requires_grad_(not only or any(part in MEMORY_WEIGHTS for part in name.split(".")))
        self.module.reward_embedding.requires_grad_(False)

    @torch.no_grad()
    def copy_embedding_for_rewards(self) -> None:
        self.module.reward_embedding.copy_(self.module.embedding.weight)

    def reward_embedding(self) -> Floats:
        return self.module.reward_embedding.detach().cpu().numpy()

    def save(self, file: Path, dtype: str = "float32") -> None:
        save_file({name: weight.to(getattr(torch, dtype)) for name, weight in self.module.state_dict().items()}, file)

    def load(self, file: Path) -> None:
        try:
            self.module.load_state_dict(load_file(file))
        except SafetensorError as error:
            raise RlplugError(f"{file} is damaged ({error}). Copy or export it again.") from error

    def _rows(self, memories: Tensor, rows: list[int]) -> Tensor:
        # Unlike indexing, this sums a repeated row's gradients in a fixed order on a CPU.
        return memories.index_select(0, torch.tensor(rows, device=self.device))


class CriticNetwork(Network):
    """Values a turn from the previous interaction and the query. It never sees the answer."""

    def __init__(self, shape: Shape, device: torch.device) -> None:
        self.module, self.device = ValueEncoder(shape).to(device), device

    def forward(self, turns: Sequence[Turn]) -> dict[str, Tensor]:
        values = self.module(*padded([turn.context["written"][-1] + turn.prompt_ids for turn in turns], self.device))
        return {"values": values.repeat_interleave(torch.tensor([len(t.ids) for t in turns], device=self.device))}


def _slots(turn: Turn) -> int:
    return len(turn.context["initial"][0])
