"""FlexAttention's mask and kernel against the dense mask. Only CUDA has its compiled backward pass."""

import numpy as np
import pytest
import torch
from families import save_family
from helpers import TASK, assert_close, flat_scores, forest, turns_of, update_with
from hypothesis import given
from hypothesis import strategies as st

from rlplug import Request, Sampling
from rlplug.backends.prefix_tree import Tree
from rlplug.backends.torch.kernels import flex
from rlplug.backends.torch.kernels.attention import TreeLayout
from rlplug.backends.torch.kernels.scoring import Scoring

CPU = torch.device("cpu")
pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
stretches = st.lists(st.tuples(st.integers(0, 1), st.sampled_from([1, 2, 5, 9])), min_size=1, max_size=4)


def blocks_of(counts, indices):
    blocks = np.zeros(indices.shape[2:], bool)
    for row, count, own in zip(blocks, counts[0, 0], indices[0, 0], strict=True):
        row[own[:count].tolist()] = True
    return blocks


@given(
    st.lists(stretches, min_size=1, max_size=5), st.sampled_from([None, 1, 3, 11]), st.integers(0, 2), st.integers(1, 3)
)
def test_the_block_mask_is_the_dense_one(rows, window, first, stride):
    """As the kernel reads it: whole blocks unasked, partial ones through `mask_mod`, and no others."""
    tree = Tree.of([[token for token, count in row for _ in range(count)] for row in rows])
    everything = np.arange(len(tree.tokens))
    nodes = everything[min(first, everything[-1]) :: stride]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(flex, "BLOCK", 4)
        mask = flex.block_mask(tree, nodes, window, CPU)
    partial, whole = (
        blocks_of(mask.kv_num_blocks, mask.kv_indices),
        blocks_of(mask.full_kv_num_blocks, mask.full_kv_indices),
    )
    asked = mask.mask_mod(0, 0, torch.arange(mask.shape[2])[:, None], torch.arange(mask.shape[3])).numpy()
    seen = (np.kron(whole, np.ones((4, 4), bool)) | np.kron(partial, np.ones((4, 4), bool)) & asked)[: len(nodes)]
    np.testing.assert_array_equal(seen[:, : len(everything)], tree.mask(nodes, everything, window))
    assert not seen[:, len(everything) :].any() and not (partial & whole).any()


def test_a_long_prompt_is_whole_blocks_and_other_branches_are_skipped():
    tree = Tree.of([[0] * 1024 + [branch] * 512 for branch in range(1, 9)])
    mask = flex.block_mask(tree, np.arange(len(tree.tokens)), None, CPU)
    assert mask.kv_num_blocks.flatten().tolist() == [1] * 40 and mask.full_kv_num_blocks.flatten()[-1] == 8 + 3


@pytest.mark.parametrize("name", ["gemma2", "gpt_oss"])
def test_training_and_prefill_through_it_equal_the_other_kernel(start, tmp_path, tracing, caplog, name):
    """With windows, a soft cap and sinks."""
    options = f"model.name={save_family(tmp_path / name, name)}", "backend.device=cpu"
    ours, theirs = start(*options, "backend.sync_every=2"), start(*options)
    assert_close(update_with(ours, forest()[:2])[0], update_with(theirs, forest()[:2])[0])
    trained = len(tracing)
    turns = ours.sample([Request(TASK, turn.prompt_ids, Sampling(2)) for turn in turns_of(forest())])
    sampled = np.concatenate([turn.sampler_logprobs for turn in turns])
    np.testing.assert_allclose(sampled, flat_scores(theirs, turns), atol=1e-4)
    assert len(tracing) > trained > 2 and "without FlexAttention" not in caplog.text


def test_a_kernel_that_is_wrong_or_missing_is_not_used(tracing, monkeypatch, caplog):
    def without_key_gradients(query, key, *rest):
        return flex._attend(query, key.detach() + 0 * key, *rest)

    for kernel, reason in ((without_key_gradients, "is off by"), (lambda *_: 1 / 0, "division by zero")):
        monkeypatch.setattr(flex, "_kernel", lambda kernel=kernel: kernel)
        assert not flex._works.__wrapped__(CPU, torch.float32, 1, 2, 16, Scoring(0.25), False)
        assert reason in caplog.text


@pytest.mark.slow
def test_the_compiled_forward_pass_skips_the_right_blocks(monkeypatch):
    """With static shapes. torch's CPU template renames its sizes as text, which spoils a symbol that extends one."""
    monkeypatch.setattr(flex, "_kernel", lambda: torch.compile(flex._attend, fullgraph=True, dynamic=False))
    tree = Tree.of([[0] * 300 + [branch] * 150 for branch in range(1, 4)])
    nodes, generator = np.arange(len(tree.tokens)), torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(*shape, len(nodes), 16, generator=generator) for shape in ((2, 3), (2,), (2,)))
    for scoring in (Scoring(0.25), Scoring(0.25, window=140)):
        with torch.no_grad():
            ours = flex.FlexTree(tree, nodes, CPU, torch.float32).attend(query, key, value, scoring)
        expected = TreeLayout(tree, CPU, torch.float32).attend(None, query, key, value, scoring)
        torch.testing.assert_close(ours, expected, atol=1e-4, rtol=1e-4)
