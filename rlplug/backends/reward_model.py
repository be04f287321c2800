"""`reward=model`: the score of a Hugging Face sequence classifier."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from rlplug.backends.causal_lm import FrozenLM
from rlplug.backends.frameworks import require
from rlplug.backends.hf.hub import model_folder
from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.interfaces.bounds import option
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.images import Image
from rlplug.interfaces.methods import Reward
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.settings import Config
from rlplug.interfaces.types import Turn
from rlplug.toolkit import images_in, name_tasks

logger = logging.getLogger(__name__)
BLIND = "A reward model reads only text, and cannot see the images. Use a judge or a reward function for those tasks."


@dataclass(kw_only=True)
class RewardModel(Reward):
    """A sequence classifier's logit for the prompt and completion. It runs on torch under either back end."""

    may_change = ("device", "batch_size")  # A resumed run may change these.
    locations = ("name",)  # It may be a local path, which the run stores as an absolute one.

    name: str
    """The classifier's folder or hub name."""
    output: int | None = option(None, at_least=0)
    """The index of the logit to use, if the classifier has several."""
    device: str = "auto"
    batch_size: int = option(8, at_least=1)
    trust_remote_code: bool = False
    on_failure: Literal["lowest", "unscored"] = "lowest"
    """If a completion is too long for the model, whether it ranks last in its group or gets no score."""

    def check(self, config: Config) -> None:
        require(self.config_key, "torch", "torch")  # The pip extra, and then the module.

    def check_images(self, image: Image, config: Config) -> None:
        raise RlplugError(BLIND)

    def frozen_models(self, config: Config) -> list[FrozenLM]:
        """Has the memory plan leave room for the classifier, as for a language model with 32-bit weights."""
        if self.device == "cpu" and config.backend.hardware()["device"] != "cpu":
            return []  # The classifier takes none of the GPU's memory.
        return [FrozenLM(name=str(self._folder()), quantize=32, trust_remote_code=self.trust_remote_code)]

    def _folder(self) -> Path:
        return model_folder(self.name, f"{self.config_key}.name", with_code=self.trust_remote_code)

    def setup(self, runtime: Runtime) -> None:
        from rlplug.backends.torch.classifier import Classifier

        folder = self._folder()
        self._tokenizer = ChatTokenizer(folder, self.trust_remote_code)
        self._classifier = Classifier(folder, self.device, self.trust_remote_code)
        outputs = self._classifier.outputs
        is_valid = outputs == 1 if self.output is None else self.output < outputs
        if not is_valid:
            raise RlplugError(f"{self.name} has {outputs} outputs. Set {self.config_key}.output to one, from 0.")

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> list[float | None]:
        with_images = [turn for turn in turns if images_in(turn.task.prompt)]  # A generator may make its own tasks.
        if with_images:
            raise RlplugError(f"{self.config_key} cannot score {name_tasks(with_images)}. {BLIND}")
        ids = {turn: self._tokenizer.encode_exchange(turn.task, turn.text) for turn in turns}
        # 10**9 stands for no limit, where the model's config gives none.
        limit = min(self._tokenizer.context_length or 10**9, self._tokenizer.inner.model_max_length)
        too_long = [turn for turn in turns if len(ids[turn]) > limit]
        if too_long:
            self._report_too_long(too_long, limit, runtime)
        fitting = [turn for turn in turns if len(ids[turn]) <= limit]
        fitting.sort(key=lambda turn: len(ids[turn]))  # So that batches need little padding.
        logits = self._classifier.logits([ids[turn] for turn in fitting], self.batch_size)
        scores = {turn: row[self.output or 0] for turn, row in zip(fitting, logits, strict=True)}
        return [scores.get(turn) for turn in turns]

    def _report_too_long(self, turns: list[Turn], limit: int, runtime: Runtime) -> None:
        """Warns, and marks each turn: `at_fault` ranks last in its group, and `reward_failed` gets no score."""
        logger.warning("The reward '%s' reads %d tokens: too few for %s.", self.label, limit, name_tasks(turns))
        runtime.count(f"reward/{self.label}/too_long", len(turns))
        for turn in turns:
            prompt_fits = len(self._tokenizer.encode_exchange(turn.task, "")) < limit
            if prompt_fits and self.on_failure == "lowest":
                turn.at_fault = True
            else:
                turn.reward_failed = True
