"""Logits processors and the sampler's top k: what is sampled, recorded and trained is one distribution."""

import math
from dataclasses import dataclass, replace

import numpy as np
import pytest
import tiny
import torch
import yaml
from helpers import (
    TASK,
    assert_close,
    assert_resumes_exactly,
    flat_scores,
    forest,
    quick_if,
    rollouts,
    turns_of,
    update_with,
)
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoModelForCausalLM, PreTrainedTokenizerFast

import rlplug
from rlplug import Group, Query, Request, RlplugError
from rlplug.builtin.samplers import Local

VOCABULARY = np.arange(len(tiny.VOCABULARY))
BANNED = list(range(14, 40))
BAN = "generator.processors=ban", f"generator.processors.ban.ids={BANNED}"
FORCED = 9
TEMPERATURE = 0.7


@dataclass
class Summing(rlplug.Processor):
    """Its state depends on every token so far. It forces a token in a quarter of its states, and else adds a bias."""

    def bind(self, tokenizer, vocabulary_size, xp):
        self._ids = xp.asarray(np.arange(vocabulary_size))

    def start(self, prompt_ids):
        return len(prompt_ids)

    def advance(self, states, tokens, xp):
        return (3 * states + tokens) % 101

    def process(self, logits, states, xp):
        biased = xp.where(self._ids == states[:, None] % 13, logits + 1.5, logits)
        return xp.where((states[:, None] % 4 == 0) & (self._ids != FORCED), -math.inf, biased)


def chain(last=Summing):
    return {"generator.processors": {"ban": rlplug.component("processor", "ban", ids=BANNED), "own": last()}}


def requests(runtime, new_tokens=12, **changes):
    sampling = replace(runtime.config.generator.sampling, max_new_tokens=new_tokens, temperature=TEMPERATURE)
    prompts = [turn.prompt_ids for turn in turns_of(forest())[::2]]
    return [Request(TASK, ids, replace(sampling, top_logprobs=3, **changes), seed=n) for n, ids in enumerate(prompts)]


@pytest.fixture
def stock(model):
    return AutoModelForCausalLM.from_pretrained(model())


def expected_logprobs(stock, turn):
    """[tokens, vocabulary] under `chain()`, from transformers' logits and a plain loop."""
    logits = stock(torch.tensor([turn.prompt_ids + turn.ids[:-1]])).logits[0, len(turn.prompt_ids) - 1 :]
    added = np.zeros(logits.shape, np.float32)
    added[:, BANNED] = -1e5
    state = len(turn.prompt_ids)
    for row, token in zip(added, turn.ids, strict=True):
        row[state % 13] += 1.5
        if state % 4 == 0:
            row[VOCABULARY != FORCED] = -1e5
        state = (3 * state + token) % 101
    return ((logits + torch.tensor(added)) / TEMPERATURE).log_softmax(-1)


def assert_consistent(runtime, stock, turns):
    scores = runtime.score(turns)
    assert not set(BANNED) & {token for turn in turns for token in turn.ids}
    assert any((turn.sampler_logprobs == 0).any() for turn in turns), "some tokens were forced"
    for turn in turns:
        expected = expected_logprobs(stock, turn).detach().numpy()
        np.testing.assert_allclose(turn.sampler_logprobs, expected[range(len(turn.ids)), turn.ids], atol=1e-4)
        np.testing.assert_allclose(scores["logprobs"][turn], turn.sampler_logprobs, atol=1e-4)
        np.testing.assert_allclose(scores["entropy"][turn], -(np.exp(expected) * expected).sum(1), atol=1e-4)
        top = np.exp(turn.sampler_top_logprobs)
        np.testing.assert_allclose(top, np.exp(-np.sort(-expected)[:, :3]), atol=1e-4)
        np.testing.assert_allclose(top, np.exp(np.take_along_axis(expected, turn.sampler_top_ids, 1)), atol=1e-4)


def test_every_way_of_decoding_draws_and_records_the_processed_distribution(start, backend, stock):
    runtime = start(backend, "backend.head_chunk_mb=0.002", **chain())
    network, options = runtime.policy("default").network, runtime.config.backend
    asked = requests(runtime)
    first = network.sample(asked)
    assert_consistent(runtime, stock, first)
    options.sync_every = 5
    assert_consistent(runtime, stock, queued := network.sample_queue(asked, 3))
    assert [turn.ids for turn in queued] == [turn.ids for turn in first]
    for changes in ({"top_k": 30}, {"top_p": 0.9}):
        assert_consistent(runtime, stock, network.sample(requests(runtime, 5, **changes)))
    continued = runtime.sample([turn.continuation(len(turn.ids) // 2) for turn in first])
    assert_consistent(runtime, stock, continued)

    plain = start(backend, "backend.fast=false", **chain())
    assert_consistent(plain, stock, slow := plain.policy("default").network.sample(asked))
    assert [turn.ids for turn in slow] == [turn.ids for turn in first]


@pytest.mark.parametrize("name", [quick_if(name == "torch", name) for name in ("torch", "mlx")])
def test_a_preempted_completion_goes_on_from_its_states(start, stock, name):
    runtime = start(f"backend={name}", "backend.sync_every=4", **chain())
    runtime.tokenizer.end_ids = frozenset()
    network = runtime.policy("default").network
    ample = network.sample(asked := requests(runtime, 70)[:4])
    footprint = network.cache_footprint()
    runtime.config.backend.kv_cache_mb = (footprint.pages_for(100) + 1) * footprint.page_bytes / 2**20
    tight = network.sample(asked)
    assert runtime.config.backend.metrics()["sampler/preempted"] > 0
    assert [turn.ids for turn in tight] == [turn.ids for turn in ample]
    assert_consistent(runtime, stock, tight)


def test_the_gradient_is_that_of_the_processed_policy_and_the_reference_is_processed(start, backend, stock):
    options = "loss=reinforce", "loss.aggregation=token_mean", "loss.entropy_coef=0.3", "loss.kl.coef=0.5"
    runtime = start(backend, *options, "backend.head_chunk_mb=0.002", "trainer.max_tokens=60", **chain())
    turns = runtime.sample(requests(runtime, 6))
    total = 0
    for number, turn in enumerate(turns):
        turn.advantages = np.full(len(turn.ids), np.sin(number))
        logprobs = expected_logprobs(stock, turn)
        total += -np.sin(number) * logprobs[range(len(turn.ids)), turn.ids].sum()
        total += 0.3 * (logprobs.exp() * logprobs).sum()
    (total / sum(len(turn.ids) for turn in turns)).backward()
    gradient, metrics = update_with(runtime, [Group(TASK, turns)])
    assert_close(gradient, {name: weight.grad.numpy() for name, weight in stock.named_parameters()})
    assert metrics["logprob_gap"] < 1e-4 and metrics["kl"] < 1e-8


def test_a_teacher_is_processed_alike_even_under_another_prompt_and_vocabulary(start, backend, model):
    runtime = start(backend, f"teacher.name={model(vocab_size=64, seed=1)}", "algorithm=gkd", **chain())
    turns = runtime.sample(requests(runtime, 6))
    scores = runtime.teacher().score(turns, distributions=True, prompts={turn: [1, 7, 8] for turn in turns})
    queries = {turn: Query(target=scores[turn].distributions, beta=0.0) for turn in turns}
    divergence = flat_scores(runtime, turns, "divergence", queries=queries)
    is_forced = np.concatenate([turn.sampler_logprobs == 0 for turn in turns])
    assert not np.concatenate([scores[turn].logprobs for turn in turns])[is_forced].any()
    assert not divergence[is_forced].any() and divergence[~is_forced].min() > 0 and divergence.max() < 20


class MinP(rlplug.Processor):
    def process(self, logits, states, xp):
        return xp.where(logits < xp.max(logits, axis=-1, keepdims=True) + math.log(0.3), -math.inf, logits)


def test_a_processor_that_reads_the_logits_never_rules_out_the_token_that_is_scored(start, backend, model):
    runtime = start(backend, f"model.reference={model(seed=1)}", "loss.kl.coef=0.1", **{"generator.processors": MinP()})
    turns = runtime.sample(requests(runtime, 6))
    sampled = np.concatenate([turn.sampler_logprobs for turn in turns])
    np.testing.assert_allclose(flat_scores(runtime, turns), sampled, atol=1e-4)

    reference = AutoModelForCausalLM.from_pretrained(model(seed=1))
    logits = torch.cat([reference(torch.tensor([x.prompt_ids + x.ids[:-1]])).logits[0, -len(x.ids) :] for x in turns])
    tokens = range(len(logits)), [token for turn in turns for token in turn.ids]
    is_cut = logits < logits.max(1, keepdim=True).values + math.log(0.3)
    assert is_cut[tokens].any()
    is_cut[tokens] = False
    expected = (logits.masked_fill(is_cut, -math.inf) / TEMPERATURE).log_softmax(-1)[tokens]
    np.testing.assert_allclose(flat_scores(runtime, turns, reference=True), expected.detach(), atol=1e-4)


def test_a_leading_space_makes_another_token_under_sentencepiece(tmp_path):
    vocabulary = {token: index for index, token in enumerate(["<unk>", "</s>", "▁", "\n", "a", "▁a"])}
    inner = Tokenizer(models.BPE(vocabulary, [("▁", "a")], unk_token="<unk>"))
    inner.pre_tokenizer, inner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    tiny.save_model(tmp_path)
    PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>").save_pretrained(tmp_path)
    tokenizer = rlplug.component("model", "causal_lm", name=str(tmp_path)).tokenizer()
    assert [MinP().id_of(text, tokenizer) for text in ("a", " a")] == [vocabulary["a"], vocabulary["▁a"]]


@dataclass
class Counting(Summing):
    calls = 0

    def advance(self, states, tokens, xp):
        Counting.calls += 1
        return super().advance(states, tokens, xp)


@dataclass
class ReadingTheHost(Summing):
    def process(self, logits, states, xp):
        return super().process(logits, torch.tensor(states.tolist()), xp)


@pytest.mark.usefixtures("as_on_cuda")
def test_processors_run_in_the_captured_step(start, stock, caplog):
    runtime = start("backend.sync_every=5", "backend.kv_cache_mb=1", **chain(Counting))
    network = runtime.policy("default").network
    network.sample(requests(runtime, 7, processors=())[:5])
    assert_consistent(runtime, stock, network.sample(requests(runtime, 7)[:5]))
    Counting.calls = 0
    assert_consistent(runtime, stock, network.sample(requests(runtime, 7)[4::-1]))
    assert Counting.calls == 0 and "runs without" not in caplog.text


@pytest.mark.slow
@pytest.mark.usefixtures("as_on_cuda")
def test_a_processor_that_a_graph_cannot_hold_runs_after_it(start, stock, caplog):
    runtime = start("backend.sync_every=5", "backend.kv_cache_mb=1", **chain(ReadingTheHost))
    assert_consistent(runtime, stock, runtime.policy("default").network.sample(requests(runtime)))
    assert "without its logits processors in CUDA graphs" in caplog.text


def test_a_run_with_a_ban_resumes_and_replays_only_under_that_ban(train):
    result = assert_resumes_exactly(train, *BAN, "selector=recent", "trainer.eval_every=2", "eval.limit=2")
    assert not set(BANNED) & {token for record in rollouts(result) for token in record["ids"]}
    assert result.series("logprob_gap")[0] < 1e-4
    replay = "generator=replay", f"generator.path={result.run_dir}", "trainer.steps=1"
    assert train(*replay, *BAN).series("ratio") == [pytest.approx(1, abs=1e-4)]
    with pytest.raises(RlplugError, match=r"logits processor Ban-\w+, which this run's config lacks"):
        train(*replay, *BAN, "generator.processors.ban.ids=[14]")


@pytest.mark.slow
def test_evaluation_is_processed_too_so_runs_that_differ_in_it_are_not_comparable(train):
    options = "trainer.steps=1", "trainer.eval_every=1", "eval.limit=4", "eval.temperature=1", "reward=exact"
    choice = "generator.processors=choice", "generator.processors.choice.texts=[a,b]"
    free, forced = train(*options), train(*options, *choice)
    assert forced.series("eval/length/mean") == [2, 2]
    assert rlplug.evaluate(forced.run_dir)["eval/length/mean"] == 2
    assert rlplug.evaluate(forced.run_dir, "generator.processors=[]")["eval/length/mean"] > 2
    report = str(rlplug.compare(free.run_dir, forced.run_dir))
    assert "not comparable" in report and "generator.processors" in report


def test_a_grammar_gives_only_its_texts_and_a_dead_end_is_an_error(start, backend):
    options = "generator.processors=[choice,bias]", "generator.processors.choice.texts=[ab,abc,'7']"
    runtime = start(backend, *options, "generator.processors.bias.tokens=[c]", "generator.group_size=16")
    assert {turn.text for turn in turns_of(runtime.rollout(runtime.draw()))} == {"ab", "abc", "7"}
    options = "generator.processors=[choice,ban]", "generator.processors.choice.texts=[ab]"
    runtime = start(backend, *options, "generator.processors.ban.tokens=[b]")
    with pytest.raises(RlplugError, match="left no token"):
        runtime.rollout(runtime.draw())


def test_they_are_listed_as_rewards_are_and_a_stored_run_keeps_their_order(train):
    listed = rlplug.configure(**{"generator.processors": [Summing(), rlplug.component("processor", "ban", ids=[5])]})
    assert [type(processor).__name__ for processor in listed.processors()] == ["Summing", "Ban"]
    bias = "generator.processors=bias", "generator.processors.bias.ids=[6]"
    result = train(*bias, "+generator.processors=ban", "generator.processors.ban.ids=[5]", "trainer.steps=0")
    stored = yaml.safe_load((result.run_dir / "config.yaml").read_text())
    assert list(stored["generator"]["processors"]) == ["bias", "ban"]


def test_given_text_is_not_processed(train):
    options = "algorithm=sft", "trainer.steps=1"
    assert train(*options, *BAN).series("loss") == train(*options).series("loss")


@dataclass
class Forgetful(Local):
    def sample(self, requests, runtime):
        turns = super().sample(requests, runtime)
        return [replace(turn, processor_states=None) for turn in turns]


@pytest.mark.parametrize(
    ("options", "settings", "words"),
    [
        (("generator.processors.ban.ids=[999]",), {}, "Use ids from 0 to"),
        (("generator.processors.ban.tokens=[ab]",), {}, "needs single tokens"),
        (("generator.processors.ban.ids=[]",), {}, "Set generator.processors.ban.tokens"),
        ((), {"sampler": Forgetful()}, "did not run on"),
    ],
)
def test_refusals(train, options, settings, words):
    with pytest.raises(RlplugError, match=words):
        train(*BAN, *options, **settings)
