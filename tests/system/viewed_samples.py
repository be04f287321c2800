"""Users' code for the runs that the viewer's tests read."""

import json
import time
from urllib.request import ProxyHandler, Request, build_opener


class Game:
    def reset(self, task, seed):
        self.turns = 0
        return "guess the letter"

    def step(self, reply):
        self.turns += 1
        return f"hint {self.turns}", 0.25, False


def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


def critic(task, base_url):
    """It follows one draft with two messages, and then starts afresh."""

    def ask(*texts):
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        body = json.dumps({"model": "policy", "messages": messages}).encode()
        request = Request(f"{base_url}/chat/completions", body, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request) as response:
            return json.load(response)["choices"][0]["message"]["content"]

    draft = ask("write")
    ask("write", draft, "shorter")
    ask("write", draft, "longer")
    ask("sum up")
    return 1.0


calls = []


def verl_score(data_source, solution_str, ground_truth, extra_info=None):
    calls.append(solution_str)
    if len(calls) == 2:
        time.sleep(999)
    return {"score": 1.0, "response": [{"role": "user", "content": "well done"}], "unanswered": "no"}
