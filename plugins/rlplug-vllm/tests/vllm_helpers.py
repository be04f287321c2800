"""What the tests on the stand-in and those on real vLLM share."""

import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import tiny
import torch
import vision_families
from helpers import TASK
from transformers import AutoModelForCausalLM, AutoTokenizer

from rlplug import Request, Sampling, Stop


def vision_model(family, folder, **text_changes):
    """As in Gemma's own vocabulary, a run of newlines is one token, and so merges with those around an image."""
    vision_families.build(family, folder, **text_changes)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if family == "gemma3":
        tokenizer.add_tokens(["\n\n", "\n\n\n", "\n\n\n\n"])
    tokenizer.save_pretrained(folder)
    return folder


def until(condition):
    deadline = time.monotonic() + 900
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def has_ended(child):
    try:
        return child.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def servers_under(parent):
    """The guards, the stand-ins and their children."""
    guards = [child for child in parent.children() if not has_ended(child) and "rlplug_guard" in str(child.cmdline())]
    return [each for guard in guards for each in (guard, *guard.children(recursive=True))]


def update(runtime):
    """Makes completions longer."""
    policy = runtime.policy("default")
    turn = Request(TASK, [5, 6], Sampling(2)).reply([tiny.EOS, tiny.EOT], [0, 0], "", Stop.LENGTH)
    policy.update([turn], lambda _: lambda outputs: {"loss": outputs["logprobs"].sum()}, "test")
    runtime.config.sampler.refresh(runtime)


def sample_during(runtime, requests, action):
    """Calls `action` again and again while the requests are sampled."""
    sampler = runtime.config.sampler
    sampler.refresh(runtime)
    with ThreadPoolExecutor(1) as thread:
        turns = thread.submit(sampler.sample, requests, runtime)
        while not turns.done():
            action()
        return turns.result()


def run_in_a_process(toy, options, folder, before=""):
    program = f"{before}\nfrom rlplug.cli import main\nraise SystemExit(main())"
    arguments = "train", *toy, *options, "reward=length", "reward.length.target=1", f"run_dir={folder}"
    return subprocess.Popen([sys.executable, "-c", program, *arguments])


def check_update_in_mid_completion(runtime, folder, prompt, meanwhile=lambda: None):
    """Each token's log-prob is what transformers gives it under its own version's weights, and not under the next."""
    policy = runtime.policy("default")
    models = {}

    def keep_weights():
        export = folder / f"version-{policy.version}"
        export.mkdir()
        runtime.config.model.export(policy.network, export, runtime.config.model.has_adapter, "float32")
        models[policy.version] = AutoModelForCausalLM.from_pretrained(export)

    def next_version():
        time.sleep(0.5)
        meanwhile()
        if len(models) < 6:
            update(runtime)
            keep_weights()

    keep_weights()
    requests = [Request(TASK, prompt, Sampling(50, temperature=0.8), seed=seed) for seed in range(48)]
    turns = sample_during(runtime, requests, next_version)
    own, following = [], []
    for turn in turns:
        ids = torch.tensor([turn.prompt_ids + turn.ids])
        for version in set(turn.versions):
            for gaps, model in (own, models[version]), (following, models.get(version + 1)):
                if model:
                    logits = model(ids).logits[0, len(prompt) - 1 : -1].detach() / 0.8
                    logprobs = logits.log_softmax(-1)[range(len(turn.ids)), turn.ids].numpy()
                    gaps += np.abs(logprobs - turn.sampler_logprobs)[turn.versions == version].tolist()
    spanning = sum(len(set(turn.versions)) > 1 for turn in turns)
    print(
        f"{spanning} of {len(turns)} completions span versions. Of {len(own)} tokens, the largest gap is "
        f"{max(own):.2g} to its own version, and the mean gap {np.mean(following):.2g} to the next."
    )
    assert spanning and max(own) < 1e-4 and np.mean(following) > 0.01
