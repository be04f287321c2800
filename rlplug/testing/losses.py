"""What must hold of a loss. Gradients come from the real update of a tiny model, on each installed back end."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from unittest.mock import patch

import numpy as np

from rlplug.interfaces.arrays import ArrayNamespace
from rlplug.interfaces.types import DEFAULT_POLICY, Floats, Group, LossInputs, LossOutput, Request, Stop, Task
from rlplug.testing.bench import BACKENDS, Subject, expect
from rlplug.training.loop import score
from rlplug.training.metrics import Metrics
from rlplug.training.runtime import LiveRuntime
from rlplug.training.update import update_once

ALONE = "with each turn in a micro-batch of its own"


def direction(subject: Subject) -> None:
    for runtime in _runtimes(subject):
        for advantages, drift in product(([1, -1], [-1, 1]), (0, 0.05)):
            group, policy = _group(runtime, [3, 3], advantages, drift), runtime.policy(DEFAULT_POLICY)
            leads = []
            for turn, advantage in zip(group.turns, advantages, strict=True):
                policy.optimizer.accumulate([turn], lambda outputs: {"loss": outputs["logprobs"].sum()})
                leads.append(advantage * _flat(policy.optimizer.gradients()))
                policy.optimizer.clear()
            expect(
                (change := -_gradient(runtime, [group]) @ np.sum(leads, axis=0)) > 0,
                f"Of two turns with the advantages {advantages}, a step should make the better one likelier against "
                f"the other. Its log-prob's lead changes by {change:.2g} for a unit of step. Terms are minimised.",
            )


def micro_batches(subject: Subject) -> None:
    for runtime in _runtimes(subject):
        expect(
            (gap := _split_gap(runtime, [3, 3, 3])) < 1e-3,
            f"Completions of 3 tokens should give the same gradient together and {ALONE}. It differs by {gap:.1%}. "
            "A row's terms may depend only on that row; compute whatever spans turns in prepare().",
        )


def masks(subject: Subject) -> str | None:
    for runtime in _runtimes(subject):
        if _split_gap(runtime, [3, 3, 3]) >= 1e-3:
            return "padding can be told apart only once micro_batches passes"
        expect(
            (gap := _split_gap(runtime, [1, 5, 2])) < 1e-3,
            f"Completions of 1, 5 and 2 tokens should give the same gradient padded together and {ALONE}. It differs "
            f"by {gap:.1%}. In a sum or mean along a row, use inputs.mask and inputs.lengths.",
        )
        group = _group(runtime, [3, 2, 4], [1, -1, 3])
        group.turns[2].weight = 0
        expect(
            (gap := _gap(*(_gradient(runtime, [Group(group.task, group.turns[:n])]) for n in (3, 2)))) < 1e-3,
            f"A third completion of weight 0 should leave the gradient of two as it is. It changes it by {gap:.1%}. "
            "Leave such turns out in prepare().",
        )
    return None


def vanishes(subject: Subject) -> None:
    for runtime in _runtimes(subject):
        loss = runtime.config.loss
        with patch.object(loss.kl, "coef", 0.0), patch.object(loss, "entropy_coef", 0.0):  # The core's own terms.
            expect(
                (norm := np.linalg.norm(_gradient(runtime, [_group(runtime, [3, 2], [0, 0])]))) < 1e-7,
                f"With vanishes = True, turns of advantage 0 are skipped, so they should have no gradient. "
                f"Its norm is {norm:.2g}. Set vanishes = False.",
            )


def backends(subject: Subject) -> str | None:
    if subject.configure().loss.needs().backend:
        return "it declares one back end"
    gradients = [_gradient(runtime, [_group(runtime, [1, 5, 2], [1, -1.5, 0.5])]) for runtime in _runtimes(subject)]
    if len(gradients) < 2:
        return f"only {BACKENDS[0]} is installed; the torch and mlx extras add the other"
    expect(
        (gap := _gap(*gradients)) < 1e-3,
        f"Completions of 1, 5 and 2 tokens should give the same gradient on torch and MLX. It differs by {gap:.1%}. "
        "Use only operators and xp: arrays' own methods differ between the two.",
    )
    return None


def _runtimes(subject: Subject) -> Iterator[LiveRuntime]:
    declared = subject.configure().loss.needs().backend
    return (subject.shared(backend=name).runtime for name in ([declared] if declared else BACKENDS))


def _group(
    runtime: LiveRuntime, lengths: Sequence[int], advantages: Sequence[float], drift: float = 0.3, seed: int = 0
) -> Group:
    """Rewards follow the advantages. With `drift`, the old policy is far enough for some clips to bind."""
    rng, request = (
        np.random.default_rng(seed),
        Request(Task("task", "prompt"), [5, 6, 7], runtime.config.generator.sampling),
    )
    turns = [request.reply(rng.integers(1, 200, length).tolist(), [0.0] * length, "", Stop.END) for length in lengths]
    current = runtime.score(turns)["logprobs"]
    for place, (turn, advantage) in enumerate(zip(turns, advantages, strict=True)):
        # The first completion stays close, so that no clip range silences them all.
        turn.sampler_logprobs = turn.old_logprobs = current[turn] + rng.normal(0, drift * (place > 0), len(turn.ids))
        turn.reward, turn.advantages = (advantage + 1) / 2, np.full(len(turn.ids), float(advantage))
    score(turns, runtime)
    return Group(request.task, turns)


def _gradient(runtime: LiveRuntime, groups: Sequence[Group]) -> Floats:
    """Unclipped. The weights stay as they are."""
    policy, seen = runtime.policy(DEFAULT_POLICY), []
    with (
        patch.object(policy.optimizer, "step", lambda *_: seen.append(policy.optimizer.gradients())),
        patch.object(policy, "version", policy.version),
    ):
        try:
            update_once(groups, runtime, Metrics())
        except (AttributeError, TypeError, ValueError) as error:
            error.add_note(f"That was with backend={runtime.config.backend.framework}. Use only operators and xp.")
            raise
    return _flat(seen[0])


def _split_gap(runtime: LiveRuntime, lengths: Sequence[int]) -> float:
    """Each field of the loss's inputs differs between the rows, so that a statistic of any shows which are together."""
    rng, loss, groups = np.random.default_rng(1), runtime.config.loss, []
    for seed, advantages in enumerate(([1, -1.5, 2], [-0.3, 0.7, -2.5], [0.2, 3, -0.8])):
        groups.append(_group(runtime, lengths, advantages, seed=seed))
    for turn in (turn for group in groups for turn in group.turns):
        turn.sampler_logprobs = turn.sampler_logprobs + rng.normal(rng.normal(0, 0.5), 0.2, len(turn.ids))
        if turn.ref_logprobs is not None:
            turn.ref_logprobs = turn.ref_logprobs + rng.normal(rng.normal(0, 0.5), 0.2, len(turn.ids))
    compute = loss.compute

    def with_varied_entropy(inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        """A tiny model's is nearly the same everywhere."""
        return compute(replace(inputs, entropy=inputs.entropy * xp.sigmoid(inputs.advantages)), xp)

    with patch.object(loss, "compute", with_varied_entropy):
        with patch.object(runtime.policy(DEFAULT_POLICY), "_max_tokens", 1):
            apart = _gradient(runtime, groups)
        return _gap(_gradient(runtime, groups), apart)


def _flat(gradients: dict[str, Floats]) -> Floats:
    return np.concatenate([gradients[name].ravel() for name in sorted(gradients)], dtype=float)


def _gap(actual: Floats, expected: Floats) -> float:
    return float(np.linalg.norm(actual - expected)) / max(float(np.linalg.norm(expected)), 1e-12)


CHECKS = (direction, micro_batches, masks, vanishes, backends)
