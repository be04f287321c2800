from collections.abc import Sequence
from dataclasses import dataclass

from rlplug import ArrayNamespace, Config, Group, Loss, LossInputs, LossOutput, Needs, Prepared, Query, Runtime, option
from rlplug.builtin.losses.unread_advantage import refuse_unread_advantage
from rlplug.toolkit import log_teacher_kl, top_k_jsd


@dataclass
class GKD(Loss):
    """The divergence from a teacher's next-token distribution at each token (Agarwal et al. 2024, arXiv:2306.13649).

    On the fast path, memory does not grow with tokens * vocabulary, since logits are made in chunks from hidden states.
    """

    # The checks that `rlplug check` skips for this class, and why.
    exempt = {"direction": "it reads no advantages"}

    beta: float = option(0.5, at_least=0, at_most=1)
    """0 is KL(teacher‖policy), 1 is KL(policy‖teacher), and between them lies the generalised Jensen-Shannon."""
    top_k: int = option(0, at_least=0)
    """Compares only the teacher's k likeliest tokens, and one class for the rest. 0 takes the whole vocabulary."""
    teacher: str = "teacher"
    """The config's `teacher`, or the name of one of its `teachers`."""

    def needs(self) -> Needs:
        return Needs(tied_groups=True)  # A group whose rewards are all equal still teaches, so selectors must keep it.

    def check(self, config: Config) -> None:
        config.teacher_named(self.teacher)
        refuse_unread_advantage(config, "gkd", "To learn from rewards too, use algorithm=distill advantage.base=grpo.")

    def setup(self, runtime: Runtime) -> None:
        runtime.teacher(self.teacher)  # The first call loads the teacher.

    def prepare(self, groups: Sequence[Group], runtime: Runtime) -> Prepared:
        """Runs the teacher, and gives each turn a `Query`: a request for more outputs of the policy's forward pass.

        The outputs reach `compute` in `inputs.outputs`. They are the divergence itself, or with `top_k` the policy's
        log-probs of the teacher's k tokens, [turns, tokens, k].
        """
        turns = [turn for group in groups for turn in group.turns if turn.weight]  # Weight 0 masks a turn.
        scores = runtime.teacher(self.teacher).score(turns, self.top_k, distributions=self.top_k == 0)
        log_teacher_kl({turn: scores[turn].logprobs for turn in turns}, runtime)
        if self.top_k == 0:  # The back end computes the divergence itself, in chunks, since the logits are large.
            return Prepared(queries={turn: Query(target=scores[turn].distributions, beta=self.beta) for turn in turns})

        queries = {}
        teacher_logprobs = {}
        for turn in turns:
            top_k = scores[turn].top_k
            assert top_k is not None, "the teacher was asked for its top k"
            queries[turn] = Query(candidates=top_k.ids)
            teacher_logprobs[turn] = top_k.logprobs
        return Prepared(constants={"teacher": teacher_logprobs}, queries=queries)

    def compute(self, inputs: LossInputs, xp: ArrayNamespace) -> LossOutput:
        if self.top_k:
            terms = top_k_jsd(inputs.outputs["candidate_logprobs"], inputs.constants["teacher"], self.beta, xp)
        else:
            terms = inputs.outputs["divergence"]
        return LossOutput(terms, {"teacher/divergence": terms})
