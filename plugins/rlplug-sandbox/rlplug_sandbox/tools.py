"""The sandbox as a tool: `generator.functions=rlplug_sandbox.tools:run_python`, or in an agent's own code."""

from rlplug_sandbox.sandbox import Sandbox

SANDBOX = Sandbox()
# On import, since a tool's own errors go to the model, which would then train on them.
SANDBOX.require()


def run_python(code: str) -> str:
    """Runs a Python program, and returns what it prints."""
    done = SANDBOX.run(code)
    endings = {"ok": "", "timeout": "It ran out of time.", "too_much_output": "It printed too much."}
    return (done.stdout + endings.get(done.status, done.stderr.strip().rpartition("\n")[2])).strip()
