"""The devices, flags and environment of the servers that `sampler.start=true` starts."""

import importlib.util
import json
import os
import re
import shutil
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from rlplug import Config, RlplugError
from rlplug.toolkit import visible_gpus
from rlplug_vllm.inside import rlplug_gateway
from rlplug_vllm.weights import ExportedWeights, dtype_of

ENTRY_POINT = "vllm.entrypoints.launchers.api_server.entry"
"""What `vllm serve` runs for one server. That command fails in builds that have another package's name."""
OWN_FLAGS = ("--host", "--port", "--uds", "--api-key", "--model")
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
"""The values that vLLM takes for --max-lora-rank."""
OWN_GPU_SHARE = 0.85
"""Of a GPU of its own, a server leaves the rest free for reloading weights."""
WORKING_SHARE = 0.2
"""Of a GPU that it shares with the trainer, a server takes this beside its weights, mostly for its KV cache."""
TORCHRUN_VARIABLE = re.compile(r"(LOCAL_|GROUP_|ROLE_)?(RANK|WORLD_SIZE)|ROLE_NAME|MASTER_(ADDR|PORT)|TORCHELASTIC_.*")
"""With these, a server's own process group would look for the trainer's."""


@dataclass(frozen=True)
class Placement:
    gpus: list[list[str]]
    """For each server, its GPUs' ids. They are empty on a machine without CUDA."""
    shared: bool
    """Whether these are the trainer's GPUs."""


def place(config: Config, servers: int | None, gpus_per_server: int) -> Placement:
    """Gives the servers the GPUs that the trainer leaves on this machine, or if it leaves none, the trainer's."""
    visible = visible_gpus()
    if not visible:
        return Placement([[] for _ in range(servers or 1)], shared=False)
    taken = _trainers_gpus(config)
    left = [gpu for index, gpu in enumerate(visible) if index not in taken]
    usable = left or visible
    count = servers or max(1, len(usable) // gpus_per_server)
    if count * gpus_per_server > len(usable):
        raise RlplugError(
            f"vLLM needs {count * gpus_per_server} GPUs, but {len(usable)} of this machine's {len(visible)} are left "
            "for it. Lower sampler.servers or sampler.gpus_per_server, or train with fewer processes."
        )
    gpus = [usable[index * gpus_per_server : (index + 1) * gpus_per_server] for index in range(count)]
    return Placement(gpus, shared=not left)


def _trainers_gpus(config: Config) -> set[int]:
    """The places among the visible GPUs of the back end's, and of any that a component names, as in `cuda:1`."""
    taken = set()
    for part in config.parts().values():
        for option in fields(part):
            value = getattr(part, option.name) if option.init else None
            if isinstance(value, str) and re.fullmatch(r"cuda:\d+", value):
                taken.add(int(value.removeprefix("cuda:")))
    names_its_gpu = str(getattr(config.backend, "device", "")).startswith("cuda:")
    if config.backend.hardware()["device"] != "cpu" and not names_its_gpu:
        taken.update(range(int(os.environ.get("LOCAL_WORLD_SIZE", 1))))  # torchrun's processes on this machine.
    return taken


def shared_gpu_share(config: Config, gpus_per_server: int, gpu_bytes: float) -> float:
    """The share of the trainer's GPU that holds a server's weights and leaves it room to work."""
    model: Any = config.model
    stored_bytes = sum(file.stat().st_size for file in model.folder.glob("*.safetensors"))
    itemsizes = {"float32": 4, "bfloat16": 2, "float16": 2}
    weights = stored_bytes * itemsizes[dtype_of(config)] / itemsizes.get(model.base_dtype(), 2)
    return min(round(weights / gpus_per_server / gpu_bytes + WORKING_SHARE, 2), OWN_GPU_SHARE)


def interpreter(python: str | None) -> str:
    """The Python that has vLLM. `python` names it or its environment, and None means the run's own."""
    if python is None:
        if importlib.util.find_spec("vllm") is None:
            raise RlplugError("This environment has no vLLM. Install it, or set sampler.python to one that has it.")
        return sys.executable
    path = Path(python).expanduser()
    found = shutil.which(path.absolute() / "bin" / "python" if path.is_dir() else os.path.expanduser(python))
    if found is None:
        raise RlplugError(f"sampler.python={python} is neither a Python nor an environment's folder.")
    return os.path.abspath(found)  # Not resolved, since an environment's Python is a link to one outside it.


def logprobs_mode(config: Config) -> str:
    """rlplug's log-probs include the temperature, and not top-p or top-k. vLLM's include all three, or none."""
    sampling = config.generator.sampling
    if not sampling.temperature or (sampling.top_p == 1 and not sampling.top_k):
        return "processed_logprobs"
    if sampling.temperature != 1:
        raise RlplugError(
            "vLLM's log-probs cannot include the temperature and leave out top-p and top-k. "
            "Set generator.temperature=1, or turn those off."
        )
    return "raw_logprobs"


def flags(config: Config, model: Path, exports: Sequence[ExportedWeights]) -> list[str]:
    """What the run's model, sampling and adapters need. `exports` are the policies' weights."""
    values = {
        "--model": model,
        "--dtype": dtype_of(config),
        # As long as the model allows and the KV cache holds, since a dialogue's length is not known in advance.
        "--max-model-len": "auto",
        "--generation-config": "vllm",
        "--logprobs-mode": logprobs_mode(config),
        "--max-logprobs": max(20, config.needs().sampler_top_k + 1),
        "--middleware": "rlplug_gateway.Gateway",
    }
    switches = ["--disable-uvicorn-access-log"]
    if "vision_config" in json.loads((model / "config.json").read_bytes()):
        switches.append("--enable-scale-out")  # The route that takes images.
        values["--limit-mm-per-prompt"] = '{"video": 0, "audio": 0}'  # It would set memory aside for them.
    if getattr(config.model, "trust_remote_code", False):
        switches.append("--trust-remote-code")
    if config.model.has_adapter:
        switches.append("--enable-lora")
        values["--max-lora-rank"] = _max_lora_rank(exports)
        values["--max-loras"] = len(exports)
        values["--max-cpu-loras"] = 2 * len(exports)  # So that one policy's new adapter never evicts another's.
    return [*(str(word) for pair in values.items() for word in pair), *switches]


def _max_lora_rank(exports: Sequence[ExportedWeights]) -> int:
    rank = max(json.loads((export.folder / "adapter_config.json").read_bytes())["r"] for export in exports)
    if rank > LORA_RANKS[-1]:
        raise RlplugError(f"vLLM serves adapters of rank {LORA_RANKS[-1]} at most. Lower model.lora.rank.")
    return min(allowed for allowed in LORA_RANKS if allowed >= rank)


def environment(inherited: Mapping[str, str], python: str, gpus: Sequence[str]) -> dict[str, str]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    # On a CPU, vLLM would take nearly all the memory, and pin every run's threads to the same cores.
    variables = {"VLLM_CPU_KVCACHE_SPACE": "2", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    for name, value in inherited.items():
        # VLLM_API_KEY is for another server, and a VLLM_PORT would be the same for all.
        if not TORCHRUN_VARIABLE.fullmatch(name) and name not in ("VLLM_API_KEY", "VLLM_PORT"):
            variables[name] = value
    gateway_folder = str(Path(rlplug_gateway.__file__).parent)
    variables |= {
        # vLLM compiles kernels with its environment's programs, such as ninja.
        "PATH": os.pathsep.join(filter(None, [os.path.dirname(python), inherited.get("PATH")])),
        "PYTHONPATH": os.pathsep.join(filter(None, [inherited.get("PYTHONPATH"), gateway_folder])),
        "PYTHONUNBUFFERED": "1",
        "VLLM_SERVER_DEV_MODE": "1",
        "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": loopback,
        "NCCL_SOCKET_IFNAME": loopback,
    }
    if gpus:
        variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
    return variables
