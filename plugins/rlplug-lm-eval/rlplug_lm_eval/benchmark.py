"""`eval.tasks.NAME=lm_eval`: a task, group or tag of lm-evaluation-harness as an evaluation set."""

import logging
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from rlplug_sandbox import Sandbox

from rlplug import Benchmark, Config, Group, Request, RlplugError, Runtime, Sampling, Task, Tokenizer, Turn, option
from rlplug.toolkit import existing_path, unknown
from rlplug_lm_eval import results
from rlplug_lm_eval.generation import complete
from rlplug_lm_eval.likelihood import measure
from rlplug_lm_eval.process import HarnessProcess
from rlplug_lm_eval.prompts import Encoder
from rlplug_lm_eval.protocol import HarnessRequest, Loaded, Question, Scored, Selection

logger = logging.getLogger("rlplug.lm_eval")
SAMPLING_OPTIONS = ("max_new_tokens", "temperature", "top_p", "top_k")
"""The options of `eval` that replace those of a task file, where they are set."""
ADDED_TOKENS = 4
"""The most tokens that a tokenizer adds to those of a text's bytes."""


@dataclass(kw_only=True)
class LMEval(Benchmark):
    """A benchmark of lm-evaluation-harness, with its own prompts and scoring. For `eval.tasks`.

    It differs from the harness's `hf` model in these ways:

    - Of the model's `generation_config.json` only the end tokens apply, and not its repetition penalty, top-k or top-p.
    - A system message that the chat template would drop is refused.
    - A special token that a message spells out stays text.
    - `num_fewshot` is refused for a task that is defined without examples.
    - GPQA's order of choices and IFEval's guess of a text's language are always seeded.

    A stored turn's reward is the task's first metric. Its `info` has the `response` that was scored, each filter's
    `extracted` answer, a choice's `loglikelihood` and `is_greedy`, and the number of its `request`.
    """

    free_text = ("system", "overrides")
    may_change = ("packages",)

    name: str
    """A task, group or tag of the harness, such as gsm8k or mmlu_pro."""
    path: Path | None = None
    """Local data in place of the hub's: a file with the rows to score, or a folder with the data set's splits.

    The rows need the columns of the hub's data set. A folder may have files that are named after their splits, or come
    from `hf download --repo-type dataset` or `save_to_disk`. Only a download has subsets, which `mmlu` needs.
    """
    fewshot_path: Path | None = None
    """With `path`, a file of the few-shot examples."""
    include_path: Path | None = None
    """A folder of your own task files. They override the harness's."""
    num_fewshot: int | None = option(None, at_least=0)
    """By default, the task's."""
    fewshot_seed: int = option(1234, at_least=0)
    """Draws the examples. The default is the harness's, and the run's seed has no part in it."""
    chat: bool = False
    """Applies the model's chat template, as the harness's --apply_chat_template does."""
    fewshot_as_multiturn: bool = True
    """With `chat`, each example is a turn of its own."""
    system: str | None = None
    """The harness's --system_instruction."""
    strip_reasoning: bool = True
    """Scores only what follows a reasoning block, within which stop strings then do not apply."""
    overrides: dict[str, object] = field(default_factory=dict)
    """Keys of the task file, such as `generation_kwargs.until`. In a group, they go to each task."""
    metadata: dict[str, object] = field(default_factory=dict)
    """The harness's --metadata, which a few tasks read."""
    max_length: int | None = option(None, at_least=2)
    """The most tokens that the model reads at once, and the window of a perplexity. By default, its context."""
    truncate: bool = False
    """Cuts the start off a prompt that is too long, as the harness does. By default, the run is refused."""
    bootstrap_iters: int = option(100, at_least=0)
    """Resamplings for the standard error of a score that is not a mean, such as BLEU. 0 leaves those out."""
    policy: str | None = None
    """In a run with several policies, the one to score. By default, the first."""
    packages: Path | None = None
    """A folder of Python packages that the harness takes before the installed ones."""
    sandbox: Sandbox = field(default_factory=Sandbox)
    """For the programs of HumanEval and MBPP."""
    _process: HarnessProcess | None = field(default=None, init=False, repr=False, compare=False)
    _longest_completion: int = field(default=0, init=False, repr=False, compare=False)

    def check(self, config: Config) -> None:
        key = self.config_key
        if self.fewshot_path and not self.path:
            raise RlplugError(f"{key}.fewshot_path goes with local rows to score. Set {key}.path too.")
        if self.policy is not None and self.policy not in config.generator.policies():
            raise unknown(f"policy in {key}.policy:", self.policy, config.generator.policies())
        if self.name.endswith((".yaml", ".yml")):
            raise RlplugError(f"{key}.name takes the name within a task file. Give its folder as {key}.include_path.")
        if "," in self.name:
            raise RlplugError(f"{key}.name takes one task, group or tag. Give each of them a set of its own.")

    def load_for_evaluation(self) -> list[Task]:
        loaded: Loaded = self._harness.call("load")
        requests = [request for question in loaded.questions for request in question.requests]
        lengths = [request["sampling"]["max_new_tokens"] for request in requests if "sampling" in request]
        self._longest_completion = max(lengths, default=0)
        logger.info(
            "%s is %s of lm-evaluation-harness: %d questions, %s-shot, %s a chat template.",
            self.config_key,
            self.name,
            len(loaded.questions),
            " or ".join(map(str, loaded.shots)),
            "with" if self.chat else "without",
        )
        return [_task(question, loaded.is_group) for question in loaded.questions]

    @property
    def max_new_tokens(self) -> int:
        return self._longest_completion

    def check_prompts(self, tasks: Sequence[Task], tokenizer: Tokenizer | None, config: Config) -> None:
        encoder = self._encoder(tokenizer, config)
        for task in tasks:
            for index, request in enumerate(task.data["requests"]):
                if request["type"] != "loglikelihood_rolling":
                    self._check_fits(task, index, encoder, config)

    def generate(self, tasks: Sequence[Task], runtime: Runtime) -> list[Group]:
        config = runtime.config
        encoder = self._encoder(runtime.tokenizer, config)
        policy = self.policy or config.generator.policies()[0]
        to_sample = []
        places = []  # For each of those, the index of the harness's request and the number of the sample.
        given: dict[str, list[Turn]] = {"loglikelihood": [], "loglikelihood_rolling": []}
        for task in tasks:
            requests: list[HarnessRequest] = task.data["requests"]
            generates = any("sampling" in request for request in requests)
            samples = range(config.eval.of(self.set_name).samples if generates else 1)
            pairs = encoder.pairs(task)
            for index, request in enumerate(requests):
                if "sampling" in request:
                    sampling = self._sampling(request, config)
                    prompt_ids = encoder.prompt(task, request, sampling.max_new_tokens)
                    for sample in samples:
                        to_sample += [Request(task, prompt_ids, sampling, policy=policy)] * request["repeats"]
                        places += [(index, sample)] * request["repeats"]
                    continue
                for context_ids, ids in pairs[index]:
                    for sample in samples:
                        turn = Request(task, context_ids, policy=policy).given(ids, runtime.decode(ids))
                        given[request["type"]].append(_placed(turn, index, sample))

        sampled = complete(to_sample, runtime, self.strip_reasoning)
        for turn, place in zip(sampled, places, strict=True):
            _placed(turn, *place)
        measure(given["loglikelihood"], given["loglikelihood_rolling"], runtime)
        # An episode's last turn carries its scores, so that is the choice which the model finds likeliest.
        choices = sorted(given["loglikelihood"], key=lambda turn: (turn.info["loglikelihood"], -turn.info["request"]))
        by_task = defaultdict(list)
        for turn in [*given["loglikelihood_rolling"], *choices, *sampled]:
            by_task[turn.task.id].append(turn)
        return [Group(task, by_task[task.id]) for task in tasks]

    def score(self, groups: Sequence[Group], runtime: Runtime) -> dict[str, float]:
        answers = [results.answer_of(group) for group in groups]
        scored: Scored = self._harness.call("score", answers, self.bootstrap_iters)
        for group, grades in zip(groups, scored.grades, strict=True):
            results.record(group, grades)
        return scored.metrics | results.pass_at_k(groups, scored.grades, list(scored.metrics))

    def close(self) -> None:
        if self._process:
            self._process.close()
        self._process = None
        self._longest_completion = 0

    @property
    def _harness(self) -> HarnessProcess:
        if self._process is None:
            selection = Selection(
                key=self.config_key,
                name=self.name,
                include_path=self._existing("include_path", is_folder=True),
                path=self._existing("path"),
                fewshot_path=self._existing("fewshot_path", is_folder=False),
                num_fewshot=self.num_fewshot,
                fewshot_seed=self.fewshot_seed,
                fewshot_as_multiturn=self.fewshot_as_multiturn,
                chat=self.chat,
                system=self.system,
                overrides=self.overrides,
                metadata=self.metadata,
            )
            self._process = HarnessProcess(selection, self._existing("packages", is_folder=True), self.sandbox)
        return self._process

    def _existing(self, name: str, is_folder: bool | None = None) -> Path | None:
        """The absolute path that the option called `name` has, if any."""
        key = f"{self.config_key}.{name}"
        if getattr(self, name) is None:
            return None
        path = existing_path(getattr(self, name), key).absolute()
        if is_folder not in (None, path.is_dir()):
            raise RlplugError(f"{key} must be a {'folder' if is_folder else 'file'}, which {path} is not.")
        return path

    def _encoder(self, tokenizer: Tokenizer | None, config: Config) -> Encoder:
        if tokenizer is None:
            raise RlplugError(f"{self.config_key} needs a language model. Remove it.")
        context = tokenizer.context_length
        if self.max_length and context and self.max_length > context:
            raise RlplugError(f"{self.config_key}.max_length exceeds the model's context. Keep it within {context}.")
        return Encoder(tokenizer, config.task.chat_template_kwargs, self.max_length or context, self.truncate)

    def _sampling(self, request: HarnessRequest, config: Config) -> Sampling:
        own = request["sampling"]
        settings = config.eval.of(self.set_name)
        chosen = {name: getattr(settings, name) for name in SAMPLING_OPTIONS if getattr(settings, name) is not None}
        return replace(Sampling(**own), stop=tuple(own["stop"]), **chosen)

    def _check_fits(self, task: Task, index: int, encoder: Encoder, config: Config) -> None:
        request: HarnessRequest = task.data["requests"][index]
        new_tokens = self._sampling(request, config).max_new_tokens if "sampling" in request else 0
        text = encoder.text(task, request) + request.get("text", "")  # This also has the chat template check it.
        # A token has at least one byte, which spares most prompts their tokenising.
        if not encoder.max_length or len(text.encode()) + ADDED_TOKENS + new_tokens <= encoder.max_length:
            return
        if new_tokens:
            length = len(encoder.prompt(task, request, new_tokens))
            fix = f"Lower eval.sets.{self.set_name}.max_new_tokens or {self.config_key}.num_fewshot"
        else:
            context_ids, ids = encoder.pair(task, request)
            length = len(context_ids)
            new_tokens = len(ids) - 1
            fix = f"Lower {self.config_key}.num_fewshot"
        if length + new_tokens > encoder.max_length:
            if new_tokens < encoder.max_length:
                fix += f", or cut off the prompts' starts as the harness does with {self.config_key}.truncate=true"
            raise RlplugError(
                f"{task.id} has a prompt of {length} tokens and needs {new_tokens} more, "
                f"but the model reads {encoder.max_length}. {fix}."
            )


def _task(question: Question, is_group: bool) -> Task:
    data = {"task": question.task, "number": question.number, "doc": question.doc, "requests": question.requests}
    return Task(
        id=f"{question.task}-{question.number}",
        prompt=question.prompt,
        answer=question.target or None,
        data=data,
        source=question.task if is_group else None,
        question=question.asked,
    )


def _placed(turn: Turn, request: int, sample: int) -> Turn:
    turn.info["request"] = request
    turn.episode = sample
    return turn
