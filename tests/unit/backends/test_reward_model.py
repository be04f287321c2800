import pytest
import tiny
import torch
from helpers import make_turn, rollouts
from transformers import AutoConfig, AutoModelForSequenceClassification

from rlplug import RlplugError, Task


@pytest.fixture
def classifier(model, tmp_path):
    def build(**changes):
        torch.manual_seed(0)
        config = AutoConfig.from_pretrained(model(), **{"num_labels": 1} | changes)
        (stock := AutoModelForSequenceClassification.from_config(config).eval()).save_pretrained(tmp_path / "judge")
        tiny.save_tokenizer(tmp_path / "judge")
        return stock, ["reward=model", f"reward.model.name={tmp_path / 'judge'}", "reward.model.device=cpu"]

    return build


@pytest.mark.parametrize("pad", [None, tiny.EOS])
def test_batched_scores_equal_the_classifiers_own(train, backend, classifier, pad):
    stock, options = classifier(pad_token_id=pad)
    for turn in rollouts(train(backend, *options, "task.chat=true", "trainer.steps=1")):
        asked = tiny.encode("u:" + turn["task"]["prompt"][0]["content"])
        ids = [tiny.BOS, *asked, tiny.EOT, *tiny.encode("a:" + turn["text"]), tiny.EOT]
        assert turn["reward"] == pytest.approx(stock(torch.tensor([ids])).logits.item(), abs=1e-5)


def test_a_text_that_is_too_long_gets_no_score_and_is_not_cut(start, classifier, caplog):
    runtime = start(*classifier(max_position_embeddings=8)[1])
    turns = [make_turn(text=text, task=Task(text, "ab")) for text in ("12345", "123456")]
    fits, too_long = runtime.config.reward["model"].score_batch(turns, runtime)
    assert fits is not None and too_long is None and "too few for task 123456" in caplog.text


@pytest.mark.parametrize(("on_failure", "blamed"), [("lowest", [True, False]), ("unscored", [False, False])])
def test_a_completion_is_at_fault_for_its_length_but_not_for_its_prompts(start, classifier, on_failure, blamed):
    runtime = start(*classifier(max_position_embeddings=8)[1], f"reward.model.on_failure={on_failure}")
    turns = [make_turn(text="123456", task=Task("t", "ab")), make_turn(text="1", task=Task("t", "abcdefgh"))]
    assert runtime.config.reward["model"].score_batch(turns, runtime) == [None, None]
    assert [turn.at_fault for turn in turns] == [not turn.reward_failed for turn in turns] == blamed


def test_a_model_that_is_no_reward_model_is_refused(start, classifier, model):
    with pytest.raises(RlplugError, match=r"has 2 outputs\. Set reward\.model\.output"):
        start(*classifier(num_labels=2)[1])
    with pytest.raises(RlplugError, match=r"lacks weights such as score\.weight"):
        start("reward=model", f"reward.model.name={model()}")
