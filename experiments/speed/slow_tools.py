"""How long 32 episodes wait for a tool that sleeps for a second. The model is scripted, so all the time is waiting."""

import asyncio
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import rlplug

TURNS = 3


def nap() -> str:
    """Sleeps."""
    time.sleep(1)
    return "rested"


async def nap_awaited() -> str:
    """Sleeps."""
    await asyncio.sleep(1)
    return "rested"


def agent(task: rlplug.Task, base_url: str) -> float:
    from openai import OpenAI

    client, messages = OpenAI(base_url=base_url), [{"role": "user", "content": "Rest."}]
    for turn in range(TURNS + 1):
        messages.append(client.chat.completions.create(model="any", messages=messages).choices[0].message)
        messages.append({"role": "user", "content": nap() if turn < TURNS else ""})
    return 1.0


@dataclass
class Calling(rlplug.Sampler):
    tool: str = "nap"

    def sample(self, requests, runtime):
        text = f'<tool_call>{{"name": "{self.tool}"}}</tool_call>'
        ids = [*runtime.encode(text), 0]
        return [request.reply(ids, np.zeros(len(ids)), text, rlplug.Stop.END) for request in requests]


def main() -> None:
    from rlplug.testing.tiny import save_model

    tools = {"type": "tools", "max_turns": TURNS + 1}
    cases = {
        "tools, in threads": ("nap", tools | {"functions": [f"{__file__}:nap"], "threads": True}),
        "tools, an async function": ("nap_awaited", tools | {"functions": [f"{__file__}:nap_awaited"]}),
        "an agent on the openai client": ("nap", {"type": "agent", "function": f"{__file__}:agent"}),
    }
    with TemporaryDirectory() as folder:
        model = save_model(Path(folder, "model"))
        for number, (name, (tool, generator)) in enumerate(cases.items()):
            *_, row = rlplug.train(
                *[
                    "trainer.steps=2",
                    "trainer.prompts_per_step=4",
                    "trainer.eval_every=0",
                    "trainer.checkpoint_every=0",
                    "trainer.max_logprob_gap=100",  # The scripted sampler has no real log-probs.
                ],
                *[f"model.name={model}", f"run_dir={folder}/{number}", *sys.argv[1:]],
                generator=generator,
                sampler=Calling(tool),
            ).metrics
            print(f"{name}: {row['time/episodes'] / TURNS:.2f} s a turn", flush=True)


if __name__ == "__main__":
    main()
