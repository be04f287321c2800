"""`teacher=local` and `teacher=self`, which compute on the run's own back end."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

from rlplug.backends.causal_lm import FrozenLM
from rlplug.backends.hf.hub import fetch, model_folder, revision_to_load
from rlplug.backends.hf.tokenizer import ChatTokenizer
from rlplug.backends.language_network import LanguageNetwork, Snapshot
from rlplug.interfaces.bounds import option
from rlplug.interfaces.compute import Model
from rlplug.interfaces.errors import RlplugError
from rlplug.interfaces.frozen import FrozenModel, FrozenNetwork
from rlplug.interfaces.images import Image
from rlplug.interfaces.learners import Policy
from rlplug.interfaces.networks import Network
from rlplug.interfaces.runtime import Runtime
from rlplug.interfaces.seeding import derive
from rlplug.interfaces.settings import Config
from rlplug.interfaces.teachers import Teacher
from rlplug.interfaces.types import Needs

OTHER_TEACHER_HINT = "Choose a teacher of the policy's family, or train on the teacher's text with algorithm=sft."


@dataclass(kw_only=True)
class LocalTeacher(Teacher):
    """A causal language model from the hub, a folder, or a run."""

    locations = ("name",)  # It may be a local path, which the run stores as an absolute one.
    model_options = ("name",)  # It may be a run or a checkpoint, which is first exported to a model's folder.

    name: str
    """A hub name, a folder, or a run or checkpoint."""
    revision: str | None = None
    quantize: int = 0
    """Bits for the teacher's weights; 0 leaves them as they are."""
    trust_remote_code: bool = False
    check_end_tokens: bool = True
    """False accepts a teacher that ends its turns with other tokens, and so punishes the policy for stopping."""

    def pin(self, option: str, earlier: Mapping[str, Any]) -> dict[str, Any]:
        """Fixes the commit of a hub model, so that a resumed run loads the same one. See `Pretrained.pin`."""
        asked = self.revision
        revision = revision_to_load(asked, earlier)
        # The hub's cache names a snapshot's folder after its commit.
        is_fetched = "_model" in vars(self)  # The cached property has been read.
        if is_fetched and revision == asked:
            self.revision = self._model.folder.name  # The commit in use is kept, since the branch may have moved.
        else:
            self.revision = fetch(self.name, f"{self.config_key}.name", revision, self.trust_remote_code).name
        return {"revision": asked, "commit": self.revision}

    def frozen_models(self, config: Config) -> list[Model]:
        """Has the memory plan leave room for the teacher."""
        return [self._model]

    def check_images(self, image: Image, config: Config) -> None:
        model = self._with_processor_of(config.model)
        writer = config.model.tokenizer()
        if isinstance(writer, ChatTokenizer):  # `load` refuses any other.
            model.text.writer = writer
            model.check_images(image, config)

    def load(self, runtime: Runtime) -> FrozenModel:
        backend = runtime.config.backend
        if not isinstance(runtime.tokenizer, ChatTokenizer):
            raise RlplugError(f"{self.config_key}=local needs model=causal_lm.")
        model = self._with_processor_of(runtime.config.model)
        backend.check_language_model(model)
        self._check_tokens(model.text, runtime.tokenizer)
        network = model.load_reader(backend, runtime.tokenizer)
        return FrozenNetwork(network, _first_policy(runtime), model.text.context_length)

    def _with_processor_of(self, policy: Model) -> FrozenLM:
        """The teacher reads the policy's ids, so it must make the same tokens of each image."""
        return replace(self._model, processor_kwargs=getattr(policy, "processor_kwargs", {}))

    @cached_property
    def _model(self) -> FrozenLM:
        folder = model_folder(self.name, f"{self.config_key}.name", self.revision, self.trust_remote_code)
        return FrozenLM(name=str(folder), quantize=self.quantize, trust_remote_code=self.trust_remote_code)

    def _check_tokens(self, theirs: ChatTokenizer, ours: ChatTokenizer) -> None:
        """Refuses a teacher whose tokens or end tokens differ from the policy's.

        Each id is compared, since equal sizes do not rule out a permuted vocabulary, and padding changes the size.
        """
        their_tokens = {index: token for token, index in theirs.vocabulary().items()}
        our_tokens = {index: token for token, index in ours.vocabulary().items()}
        all_ids = their_tokens.keys() | our_tokens.keys()
        differing = [index for index in all_ids if their_tokens.get(index) != our_tokens.get(index)]
        if differing:
            first = min(differing)
            raise RlplugError(
                f"The teacher '{self.name}' has another vocabulary than the policy, so it cannot score the policy's "
                f"tokens: {len(differing):,} ids differ, such as {first}, which is {their_tokens.get(first)!r} there "
                f"and {our_tokens.get(first)!r} here. {OTHER_TEACHER_HINT}"
            )

        def end_tokens(tokenizer: ChatTokenizer) -> str:
            return ", ".join(our_tokens.get(index, str(index)) for index in sorted(tokenizer.declared_end_ids))

        if self.check_end_tokens and theirs.declared_end_ids != ours.declared_end_ids:
            raise RlplugError(
                f"The teacher '{self.name}' ends a turn with {end_tokens(theirs)}, and the policy with "
                f"{end_tokens(ours)}, so it may punish the policy for stopping. {OTHER_TEACHER_HINT} "
                f"Or set {self.config_key}.check_end_tokens=false."
            )


@dataclass(kw_only=True)
class SelfTeacher(Teacher):
    """The policy itself, with a hint in its prompt (self-distillation, arXiv:2601.19897)."""

    hint: str | None = "{privileged_context}"
    """Text that only the teacher reads, after the question. By default, the task's column `privileged_context`."""
    weights: Literal["start", "live", "ema"] = "start"
    """Whether the teacher has the policy's starting weights, its current ones, or their exponential moving average.

    The moving average is a further copy of the trained weights, in memory and in each checkpoint.
    """
    rate: float = option(0.05, above=0, at_most=1)
    """With "ema", the teacher becomes (1 - rate) * teacher + rate * policy after each optimiser step."""

    def needs(self) -> Needs:
        return Needs(frozen_copies=1 if self.weights == "ema" else 0)

    def check(self, config: Config) -> None:
        if self.weights != "ema" and self.rate != SelfTeacher.rate:
            raise RlplugError(f"{self.config_key}.rate is for a moving average. Set {self.config_key}.weights=ema.")

    def frozen_models(self, config: Config) -> list[Model]:
        """Has the memory plan leave room for a second model, which only full training with "start" needs."""
        if self.weights == "start" and not config.model.has_adapter:
            return [config.model]
        return []

    def setup(self, runtime: Runtime) -> None:
        """The policy's starting weights are copied here, before a checkpoint or an update changes them."""
        if self.weights == "ema":
            self._average = runtime.frozen_copy(self.config_key, self.rate)
            return
        network = _first_policy(runtime).network
        self._snapshot: Snapshot | None = None
        if runtime.config.model.has_adapter and isinstance(network, LanguageNetwork):
            self._snapshot = Snapshot(network)

    def load(self, runtime: Runtime) -> FrozenModel:
        if self.weights == "ema":
            return self._average
        policy = _first_policy(runtime)
        network = policy.network
        if self.weights == "start":
            network = self._snapshot or _starting_network(runtime)
        context_length = runtime.tokenizer.context_length if runtime.tokenizer else None
        return FrozenNetwork(network, policy, context_length)


def _starting_network(runtime: Runtime) -> Network:
    model, backend = runtime.config.model, runtime.config.backend
    # With the policy's seed, a model that starts from random weights gets the same ones again.
    backend.seed(derive(runtime.config.weights_seed, "weights"))
    network: Network = model.load_frozen(backend)
    return network


def _first_policy(runtime: Runtime) -> Policy:
    return runtime.policy(runtime.config.generator.policies()[0])
