"""The network: sampling, scoring and gradients. "Bug N" is the list in the plugin's README."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import assert_close, flat_scores, turns_of, update_with
from memory_helpers import conversations, network_of, row
from rlplug_memory.memory import ShortTermMemory
from rlplug_memory.nn.layers import MemoryNorm
from rlplug_memory.vocabulary import EOS

import rlplug


@pytest.fixture
def ragged(load, tmp_path):
    """A runtime whose queries, answers and episodes all differ in length."""

    def build(*overrides, count=5):
        rows = [row(number, follow_ups=1 + number % 3) for number in range(1, count + 1)]
        runtime = load(*conversations(tmp_path / "rows.jsonl", rows), "task.eval_fraction=0", *overrides)
        module = network_of(runtime).module
        with torch.no_grad():  # So that answers end at different times.
            module.head.weight[EOS] *= 10
        return runtime

    return build


def rollout(runtime):
    groups = runtime.rollout(runtime.tasks)
    rng = np.random.default_rng(0)
    for turn in turns_of(groups):
        turn.advantages = rng.normal(size=len(turn.ids))
    assert len({len(turn.ids) for turn in turns_of(groups)}) > 1
    return groups


def by_the_book(weights, turn, heads=2):
    """One turn's full log-probs from the formulas, token by token, with no batch, cache, mask or sharing."""

    def norm(x, name):
        return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt() * weights[f"{name}.weight"]

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T

    def rope(x):
        half = x.shape[1] // 2
        angles = torch.arange(len(x))[:, None] / 10000 ** (torch.arange(half) / half)
        turned = torch.complex(x[:, :half], x[:, half:]) * torch.exp(1j * angles)
        return torch.cat([turned.real, turned.imag], 1)

    def attend(name, x, source, tokens, causal=False):
        parts = linear(x, f"{name}.query"), linear(source, f"{name}.key"), linear(source, f"{name}.value")
        mixed = []
        for q, k, v in zip(*(part.chunk(heads, 1) for part in parts), strict=True):
            scores = (rope(q) if "q" in tokens else q) @ (rope(k) if "k" in tokens else k).T / q.shape[1] ** 0.5
            if causal:
                scores = scores + torch.full_like(scores, -torch.inf).triu(1)
            mixed.append(scores.softmax(1) @ v)
        return linear(torch.cat(mixed, 1), f"{name}.out")

    def stack(name, ids, memory):
        x = weights["embedding.weight"][ids]
        for number, slots in enumerate(memory):
            at = f"{name}.{number}"
            normed = norm(x, f"{at}.self_norm")
            x = x + attend(f"{at}.self_attention", normed, normed, "qk", causal=name == "decoder")
            x = x + attend(f"{at}.cross_attention", norm(x, f"{at}.cross_norm"), slots, "q")
            gate, up = linear(norm(x, f"{at}.feed_norm"), f"{at}.up").chunk(2, 1)
            x = x + linear(gate * gate.sigmoid() * up, f"{at}.down")
            yield x

    memory = list(torch.tensor(turn.context["initial"]))
    for ids in turn.context["written"]:
        for number, states in enumerate(list(stack("encoder", ids, memory))):
            at, slots = f"memory_attention.{number}", memory[number]
            gate, rms = weights[f"{at}.norm.gate"].sigmoid(), slots.square().mean(1, keepdim=True).sqrt()
            normed = gate * weights[f"{at}.norm.weight"] * slots / (rms + 1e-6).sqrt() + (1 - gate) * slots
            memory[number] = slots + attend(f"{at}.attention", normed, states, "k")
    seen = [[*stack("decoder", turn.prompt_ids + turn.ids[:n], memory)][-1][-1] for n in range(len(turn.ids))]
    return (linear(norm(torch.stack(seen), "norm"), "head") / turn.sampling.logprob_temperature).log_softmax(1)


@pytest.mark.parametrize("max_tokens", [1, 8192])
def test_the_updates_gradient_is_that_of_the_formulas(ragged, max_tokens, capsys):
    """Bugs 1 to 4: each sampled token counts once, predicted from the token before it, and padding never does."""
    options = "generator.temperature=0.7", "loss.entropy_coef=0.3", "model.initial_memory=standard"
    runtime = ragged(*options, f"trainer.max_tokens={max_tokens}", count=3)
    groups = rollout(runtime)
    weights, loss, turns = dict(network_of(runtime).module.named_parameters()), 0, turns_of(groups)
    for turn in turns:
        table = by_the_book(weights, turn)
        chosen = table[range(len(turn.ids)), turn.ids]
        np.testing.assert_allclose(chosen.detach(), turn.sampler_logprobs, atol=5e-5)
        loss += -(chosen * torch.tensor(turn.advantages)).sum() + 0.3 * (table.exp() * table).sum()
    del weights["reward_embedding"]
    expected = torch.autograd.grad(loss / sum(len(turn.ids) for turn in turns), list(weights.values()))
    assert_close(update_with(runtime, groups)[0], {n: g.numpy() for n, g in zip(weights, expected, strict=True)})
    assert not capsys.readouterr().out


@pytest.mark.parametrize("sampling", ["temperature=1", "temperature=0", "temperature=0.6 top_k=9 top_p=0.8"])
def test_replayed_ratios_are_1_and_the_encoder_has_a_gradient(ragged, sampling):
    """Bugs 8 and 10: the replay starts from the sampler's memory, and both sides treat temperature alike."""
    runtime = ragged("model.initial_memory=standard", *(f"generator.{word}" for word in sampling.split()))
    groups = rollout(runtime)
    turns = turns_of(groups)
    runtime.config.backend.seed(1)
    ratios = np.exp(flat_scores(runtime, turns) - np.concatenate([turn.sampler_logprobs for turn in turns]))
    np.testing.assert_allclose(ratios, 1, atol=5e-5)
    gradients = update_with(runtime, groups)[0]
    writing = [name for name in gradients if name.startswith(("encoder.", "memory_attention."))]
    assert len(writing) > 30
    assert all(np.abs(gradients[name]).max() > 0 for name in writing)


def test_each_update_replays_the_writes_with_the_weights_it_finds(ragged):
    """Bug 9: no graph or memory outlives an optimiser step."""
    runtime = ragged("trainer.epochs=2", "trainer.minibatches=2", "trainer.lr=0.01")
    groups = rollout(runtime)
    update_with(runtime, groups, apply=True)
    turn, weights = turns_of(groups)[-1], dict(network_of(runtime).module.named_parameters())
    expected = by_the_book(weights, turn)[range(len(turn.ids)), turn.ids].detach()
    np.testing.assert_allclose(flat_scores(runtime, [turn]), expected, atol=5e-5)
    assert np.abs(expected.numpy() - turn.sampler_logprobs).max() > 1e-2


def test_batching_does_not_change_samples(ragged):
    together, alone = (turns_of(rollout(ragged(f"sampler.batch_size={size}"))) for size in (256, 1))
    assert [turn.ids for turn in together] == [turn.ids for turn in alone]


def test_micro_batches_count_the_writes(ragged):
    runtime = ragged()
    turns = turns_of(rollout(runtime))
    batches = network_of(runtime).split(turns, 70)
    assert [turn for batch in batches for turn in batch] == turns
    assert any(len(batch) > 1 for batch in batches)
    for batch in batches:
        writes = {(t.task.id, n): len(ids) for t in batch for n, ids in enumerate(t.context["written"])}
        assert len(batch) == 1 or sum(writes.values()) + sum(len(t.prompt_ids + t.ids) for t in batch) <= 70


def test_the_critic_reads_the_previous_interaction_and_the_query_alone(ragged):
    runtime = ragged()
    critic = runtime.critic("probe", rlplug.AdamW())
    torch.nn.init.normal_(critic.network.module.head.weight)
    turns = turns_of(rollout(runtime))
    turn = next(turn for turn in turns if len(turn.path()) == 2)
    first, previous = turn.context["written"]

    def value(**changes):
        changed = replace(turn, **changes)
        return critic.predict([changed])[changed][0]

    assert critic.predict(turns)[turn] == pytest.approx(value(), abs=1e-5)
    assert value(ids=[9], context={"written": [[8], previous]}) == value()
    assert value(context={"written": [first, [8]]}) != value() != value(prompt_ids=[8])


def test_the_memory_norm_divides_by_the_root_of_the_rms():
    gate = 1 / (1 + np.exp(4))
    assert MemoryNorm(2)(torch.tensor([4.0, -4.0])).tolist() == pytest.approx([4 - 2 * gate, 2 * gate - 4])


@pytest.mark.parametrize(
    ("kind", "mean", "std"),
    [("normal", 0, 0.02), ("standard", 0, 1), ("uniform", 0.01, 0.02 / 12**0.5), ("ones", 1, 0), ("zeros", 0, 0)],
)
def test_each_initialisation_trains(load, kind, mean, std):
    runtime = load(f"model.initial_memory={kind}")
    drawn = runtime.config.model.memory().draw(200, np.random.default_rng(0))
    assert drawn.shape == (200, 2, 3, 16)
    assert (drawn.mean(), drawn.std()) == pytest.approx((mean, std), abs=0.03 * std)
    groups = runtime.rollout(runtime.tasks[:3])
    for turn in turns_of(groups):
        turn.advantages = np.ones(len(turn.ids))
    assert 0 < update_with(runtime, groups)[1]["grad_norm"] < np.inf
    slots = network_of(runtime).memories([groups[1].turns[-1].context])
    assert np.allclose(slots, slots[:, :, :1], atol=1e-6) == (std == 0)


def test_memory_is_kept_broadcast_averaged_or_redrawn():
    """Bug 7: averaging a batch leaves its slots and features apart."""
    rng, memory = np.random.default_rng(0), ShortTermMemory(2, 3, 4)
    memory.state = kept = np.arange(48, dtype=np.float32).reshape(2, 2, 3, 4)
    assert (memory.batch(2, rng) == kept).all()
    np.testing.assert_array_equal(memory.batch(3, rng, average=True), [kept[0] + 12] * 3)
    assert np.abs(memory.batch(3, rng)).max() < 1
    memory.state = kept[1:]
    memory.resize(3)
    np.testing.assert_array_equal(memory.batch(3, rng), [kept[1]] * 3)
    memory.resize(5)
    assert memory.batch(1, rng).shape == (1, 2, 5, 4)
    memory.state = kept
    memory.reset()
    assert np.abs(memory.batch(2, rng)).max() < 1
