"""A real OpenEnv server on loopback: `openenv_server.py DESCRIPTOR SESSIONS ACTION`."""

import socket
import sys

import uvicorn
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app


class Said(Action):
    message: str


class Added(Action):
    amount: int


class Seen(Observation):
    text: str


class Tally(Environment):
    """Adds up three actions, and pays each one's running total."""

    SUPPORTS_CONCURRENT_SESSIONS = True

    def reset(self, seed=None, episode_id=None, **_):
        self.total = self.steps = 0
        return Seen(text=f"seed {seed}")

    def step(self, action, **_):
        self.total += len(action.message) if isinstance(action, Said) else action.amount
        self.steps += 1
        return Seen(text=f"total {self.total}", reward=self.total, done=self.steps == 3)

    @property
    def state(self):
        return State()


if __name__ == "__main__":
    descriptor, sessions, action = sys.argv[1:]
    app = create_fastapi_app(Tally, {"text": Said, "json": Added}[action], Seen, max_concurrent_envs=int(sessions))
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([socket.socket(fileno=int(descriptor))])
