"""Makes whole completions of what is sampled for `Turn.continuation`. `training/runtime.py` calls it.

A continuation's *stem* is the tokens that it keeps of an earlier turn. The sampler reads the stem as the end of the
prompt, and all that follows the sampler sees it as the start of the completion. The prefix cache and the prefix tree
share it between turns, as they do a prompt.
"""

from dataclasses import replace

import numpy as np

from rlplug.interfaces.component import Component, title
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.networks import Tokenizer
from rlplug.interfaces.types import Continuation, Stop, Turn


def check_continuation(request: Continuation) -> None:
    """Refuses a request that was changed so that the stem's log-probs do not hold for its completion."""
    source = request.source
    has_same_context = request.prompt_ids == source.prompt_ids + source.ids[: request.stem_length]
    has_same_temperature = request.sampling.logprob_temperature == source.sampling.logprob_temperature
    has_same_processors = request.sampling.processors == source.sampling.processors
    if not (has_same_context and has_same_temperature and has_same_processors and request.policy == source.policy):
        raise RlplugError(
            f"A continuation of task {request.task.id} must keep its turn's prompt, temperature and policy, and its "
            "logits processors, since they hold for a whole completion. "
            "To change them, make a Request whose parent is that turn."
        )


def joined(request: Continuation, rest: Turn, tokenizer: Tokenizer) -> Turn:
    """The whole completion: the request's stem, and then `rest`, which the sampler gave for it."""
    if rest.stop is Stop.FAILED:
        return rest
    source = request.source
    ids = source.ids[: request.stem_length]
    # The sampler may have gone past the end: it cannot see a stop string that begins in the stem.
    stop = None
    for token in rest.ids:
        ids.append(token)
        stop = tokenizer.stop_reason(ids, request.sampling)
        if stop:
            break
    logprobs = np.concatenate([source.sampler_logprobs[: request.stem_length], rest.sampler_logprobs])[: len(ids)]
    turn = tokenizer.reply(replace(request, prompt_ids=source.prompt_ids), ids, logprobs.tolist(), stop or rest.stop)
    turn.info = rest.info
    turn.arrays = rest.arrays
    of_source = source.details()
    for name, values in rest.details().items():
        if not request.stem_length:
            setattr(turn, name, values[: len(ids)])
        elif name in of_source:  # A replayed stem has no top k.
            setattr(turn, name, np.concatenate([of_source[name][: request.stem_length], values])[: len(ids)])
    # A stem may come from earlier weights. The turn is then as stale as its oldest token.
    stem_versions = source.token_versions()[: request.stem_length]
    if source.version is None:
        stem_versions[:] = rest.token_versions().min()
    versions = np.concatenate([stem_versions, rest.token_versions()])[: len(ids)]
    turn.version = int(versions.min())
    turn.versions = versions if versions.max() > turn.version else None
    return turn


def refuse_fragment(turn: Turn, generator: Component, tokenizer: Tokenizer) -> None:
    """Refuses a turn that goes on with its parent's unfinished text, since rewards would grade only that last part."""
    parent = turn.parent
    if parent is None or not turn.graded or (parent.role, parent.policy) != (turn.role, turn.policy):
        return
    has_ended = parent.stop is Stop.STRING or not tokenizer.end_ids.isdisjoint(parent.ids[-1:])
    if not has_ended and turn.prompt_ids == parent.prompt_ids + parent.ids:
        raise RlplugError(
            f"The {title(generator)} continues an unfinished completion of task {turn.task.id} in a child turn, so "
            "rewards would read only the last part. Sample turn.continuation(keep), which gives a whole completion."
        )
