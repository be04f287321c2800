"""Divergences between a student's and a teacher's next-token distributions, written once against `xp`."""

import math
from collections.abc import Mapping

from rlplug.interfaces.arrays import ArrayNamespace
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.types import Array, Floats, Turn

LEAST_TAIL = 1e-7


def generalised_jsd(student: Array, teacher: Array, beta: float, xp: ArrayNamespace) -> Array:
    """From log-probs along the last axis: β KL(T‖M) + (1 - β) KL(S‖M), where M = β T + (1 - β) S.

    That tends to 0 at both ends, so β = 0 is defined as KL(T‖S), and β = 1 as KL(S‖T) (arXiv:2306.13649).
    """

    def kl(p: Array, q: Array) -> Array:
        return xp.sum(xp.exp(p) * (p - q), axis=-1)

    if beta in (0, 1):
        return kl(student, teacher) if beta else kl(teacher, student)
    mixture = xp.logaddexp(teacher + math.log(beta), student + math.log(1 - beta))
    return beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture)


def top_k_jsd(student: Array, teacher: Array, beta: float, xp: ArrayNamespace) -> Array:
    """Over some tokens, and one further class for all the others. It is a lower bound on the whole divergence.

    Leaving the others out, or renormalising without them, would hide the mass that the student misplaces.
    """

    def tail(logprobs: Array) -> Array:
        return xp.log(xp.maximum(1 - xp.sum(xp.exp(logprobs), axis=-1, keepdims=True), LEAST_TAIL))

    return generalised_jsd(student, teacher, beta, xp) + generalised_jsd(tail(student), tail(teacher), beta, xp)


def log_teacher_kl(teacher_logprobs: Mapping[Turn, Floats], runtime: Runtime) -> None:
    """Logs `teacher/kl`: the mean of the sampler's log-prob minus the teacher's, over the sampled tokens."""
    sampled = {turn: values for turn, values in teacher_logprobs.items() if turn.sampled}
    if tokens := sum(len(turn.ids) for turn in sampled):
        total = sum(float((turn.sampler_logprobs - values).sum()) for turn, values in sampled.items())
        runtime.log("teacher/kl", total / tokens)
