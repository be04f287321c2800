"""`reward=judge`: asks a model to grade completions. `verdicts.py` has the prompt, and reads the answers."""

import json
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, TypeAlias
from urllib.parse import urlsplit

from rlplug import Config, Image, Request, Reward, RlplugError, Runtime, Sampling, Task, Turn, component, option
from rlplug.toolkit import (
    CompletionReader,
    HttpError,
    Unavailable,
    images_in,
    in_threads,
    openai_content,
    request_json,
    with_retries,
    without_images,
)
from rlplug_agents import verdicts
from rlplug_agents.verdicts import Transcript, Transcripts, Unreadable

Messages: TypeAlias = list[dict[str, Any]]
STATUSES_ABOUT_ONE_REQUEST = (400, 413, 422)
"""HTTP statuses that fail only one question, as a content filter or a full context does. Other refusals end the run."""
OPENAI_URL = "https://api.openai.com/v1"
TOKEN_LIMITS = (1024, 4096, 16384)
"""An answer that is cut off is asked for again under the next limit. The largest would not fit a small context."""


@dataclass(frozen=True)
class Question:
    """One request to the judge."""

    messages: Messages
    transcripts: list[Transcript]
    """The completions that it shows, each with its earlier turns."""
    read: Callable[[dict[str, Any]], Any]
    """Computes `Judgement.value` from the verdict, which is the JSON object that ends the judge's answer."""


@dataclass(frozen=True)
class Judgement:
    value: Any
    """A score from 0 to 1, or a list of them for a ranking. None after a failure."""
    reasons: str
    """The judge's whole answer."""
    failure: str | None = None
    cut_off: bool = False


@dataclass(kw_only=True)
class Judge(Reward):
    """A model grades by a rubric, from 0 to 1: on any OpenAI-compatible server, or without `url` in this process.

    The judge sees the task's prompt, tools and answer, and the whole conversation without its reasoning, quoted as
    JSON. It decodes greedily. Only a JSON object or a line such as `Score: 7` at the very end of its answer counts. Its
    whole answer is stored as `info["judge/reasons"]`.

    A generator of your own tells the judge what the policy saw through `Turn.info`: `prompt` and `tools` in the first
    turn, if they are not the task's, and `response` for the messages that followed a turn.

    A completion that the judge cannot grade, while it grades others, ranks last and counts in `reward/judge/failed`. If
    that happens to every completion of a task and to a harmless one too, the task is unscored. A ranking that fails is
    replaced by single scores, and counts in `reward/judge/unranked`. If the judge grades nothing, the run stops.
    """

    free_text = ("rubric",)  # `${...}` in this option is plain text, and is not interpolated.
    may_change = ("url", "key_variable", "concurrency", "timeout", "retries", "wait")  # A resumed run may change these.
    model_options = ("model",)  # If `model` names a run or a checkpoint, rlplug exports it to a model's folder.

    model: str
    """The judge's name on the server. Without `url`, a model of any family to load on the run's back end."""
    rubric: str | list[str]
    """Text, for a score up to `scale`. Or a list of criteria, each of which gets one of `choices`."""
    url: str | None = None
    """The server's address, ending in `/v1`."""
    mode: Literal["single", "rank"] = "single"
    """With rank, the judge orders a group's completions, shuffled and then reversed."""
    scale: int = option(10, at_least=1)
    """The highest score for a rubric that is text. The reward is the score divided by this."""
    choices: list[str] = field(default_factory=lambda: ["no", "yes"])
    """The answers to a criterion, from worst to best."""
    weights: list[float] = field(default_factory=list, metadata={"finite": True})
    """The criteria's weights. By default they are equal."""
    show_answer: bool = True
    """Whether the judge sees the task's answer, if it has one."""
    show_images: bool = True
    """Whether the judge sees the prompt's images, for which it needs a vision tower. Otherwise it reads "[image]"."""
    max_tokens: int | None = option(None, at_least=1)
    """The limit on the judge's answer, with its reasoning. By default it grows as needed, up to 16,384."""
    request_kwargs: dict[str, object] = field(default_factory=dict)
    """Override the request's fields. None removes one."""
    key_variable: str | None = None
    """The environment variable that holds the API key. Without it, only OpenAI's server gets `OPENAI_API_KEY`.

    If `OPENAI_BASE_URL` is set, that server gets it instead.
    """
    concurrency: int = option(16, at_least=1)
    """Requests at a time."""
    timeout: float = option(600.0, above=0)
    """Seconds for one request."""
    retries: int = option(3, at_least=0)
    """Further attempts at a request that fails."""
    wait: float = option(1.0, at_least=0, finite=True)
    """Seconds before the first retry."""

    def check(self, config: Config) -> None:
        key = self.config_key
        criteria = 0 if isinstance(self.rubric, str) else len(self.rubric)
        if not self.rubric:
            raise RlplugError(f"{key}.rubric is empty. Say what a good completion is.")
        if self.url is not None and not re.match("https?://", self.url):
            raise RlplugError(f"{key}.url must be an address such as http://127.0.0.1:8000/v1.")
        if self.weights and (len(self.weights) != criteria or min(self.weights) < 0 or not sum(self.weights)):
            raise RlplugError(f"{key}.weights needs a number, 0 or more, for each criterion in the list {key}.rubric.")
        distinct_choices = {choice.casefold() for choice in self.choices}
        if len(distinct_choices) < 2 or len(distinct_choices) < len(self.choices):
            raise RlplugError(f"{key}.choices needs two or more different words.")
        if self.key_variable and not os.environ.get(self.key_variable):
            raise RlplugError(f"{key}.key_variable must be the name of an environment variable that is set.")
        if self.url is None and config.trainer.asynchronous:
            raise RlplugError(f"In asynchronous training the judge must be on a server. Set {key}.url.")

    def check_images(self, image: Image, config: Config) -> None:
        if self.url is not None or not self.show_images:
            return
        (model,) = self.frozen_models(config)
        try:
            model.check_images(image, config)
        except RlplugError as error:
            raise RlplugError(f"{error} Or set {self.config_key}.show_images=false.") from error

    def frozen_models(self, config: Config) -> list[Any]:
        """The local judge, if there is one, so that the core leaves device memory for it."""
        return [component("model", "causal_lm", name=self.model)] if self.url is None else []

    def setup(self, runtime: Runtime) -> None:
        self._transcripts = Transcripts(runtime.tokenizer)
        self._token_limits = TOKEN_LIMITS if self.max_tokens is None else (self.max_tokens,)
        self._is_reasoning_model = False
        if self.url is None:
            (model,) = self.frozen_models(runtime.config)
            self._tokenizer = model.tokenizer()
            self._network = model.load_frozen(runtime.config.backend)

    def close(self) -> None:
        self._network = None

    def score_batch(self, turns: Sequence[Turn], runtime: Runtime) -> list[float]:
        """Gives NaN to a completion that keeps the judge from a verdict, so that it ranks last. An outage raises."""
        transcripts = {turn: self._transcripts.of(turn) for turn in turns}
        grades = {}
        # Evaluation always uses scores. Ranks compare a policy with itself, and cannot show progress.
        if self.mode == "rank" and not runtime.evaluating:
            grades = self._rank_groups(turns, transcripts, runtime)
        # A group whose ranking has failed gets scores too, so that only the completion which caused it pays.
        unranked = [turn for turn in turns if turn not in grades]
        questions = [self._score_question(turn.task, transcripts[turn]) for turn in unranked]
        scored = self._rule_out_an_outage(questions, self._ask(questions))
        grades.update(zip(unranked, scored, strict=True))
        for turn, grade in grades.items():
            turn.info[f"{self.label}/reasons"] = grade.reasons
            runtime.log(f"reward/{self.label}/failed", grade.failure is not None)
            if grade.failure:
                turn.info[f"{self.label}/failure"] = grade.failure
        self._excuse_ungradable_tasks(grades)
        return [math.nan if grades[turn].failure else grades[turn].value for turn in turns]

    def _excuse_ungradable_tasks(self, grades: dict[Turn, Judgement]) -> None:
        """Leaves a task unscored if even a harmless completion gets no verdict, as when a filter refuses its prompt."""
        graded = {turn.task.id for turn, grade in grades.items() if not grade.failure}
        suspects = {turn.task.id: turn.task for turn in grades if turn.task.id not in graded}
        controls = self._ask([self._score_question(task, "Hello.") for task in suspects.values()])
        ungradable = {task_id for task_id, control in zip(suspects, controls, strict=True) if control.failure}
        for turn in grades:
            if turn.task.id in ungradable:
                turn.reward_failed = True

    def _score_question(self, task: Task, transcript: Transcript) -> Question:
        read: Callable[[dict[str, Any]], float]
        if isinstance(self.rubric, str):
            form = f'"score": a number from 0 to {self.scale}'
            read = partial(verdicts.read_score, scale=self.scale)
        else:
            form = f'"verdicts": [for each criterion in order, one of {json.dumps(self.choices)}]'
            weights = self.weights or [1.0] * len(self.rubric)
            read = partial(verdicts.read_criteria, choices=self.choices, weights=weights)
        return Question(self._messages(task, form, {"completion": transcript}), [transcript], read)

    def _ranking_question(self, task: Task, transcripts: list[Transcript]) -> Question:
        form = '"ranking": [all the completions\' numbers, the best first]'
        numbered = {str(number): transcript for number, transcript in enumerate(transcripts, 1)}
        read = partial(verdicts.read_ranking, count=len(transcripts))
        return Question(self._messages(task, form, {"completions": numbered}), transcripts, read)

    def _rank_groups(
        self, turns: Sequence[Turn], transcripts: dict[Turn, Transcript], runtime: Runtime
    ) -> dict[Turn, Judgement]:
        """Has each group ranked twice, shuffled and then reversed, which cancels a bias for position.

        A group for which either ranking fails is left out.
        """
        groups: dict[str, list[Turn]] = {}
        for turn in turns:
            groups.setdefault(turn.task.id, []).append(turn)

        orders: dict[str, list[str]] = {}
        questions = []
        for task_id, group in groups.items():
            # Equal completions are shown once, so that they get one rank. As JSON they can be compared and sorted.
            distinct = sorted({json.dumps(transcripts[turn]) for turn in group})
            permutation = runtime.rng(self.label, task_id).permutation(len(distinct))
            orders[task_id] = [distinct[index] for index in permutation]
            if len(distinct) > 1:
                shown = [json.loads(text) for text in orders[task_id]]
                questions.append(self._ranking_question(group[0].task, shown))
                questions.append(self._ranking_question(group[0].task, shown[::-1]))

        rankings = iter(self._ask(questions))
        grades = {}
        for task_id, group in groups.items():
            order = orders[task_id]
            if len(order) == 1:
                grades.update(dict.fromkeys(group, Judgement(0.5, "All the completions are the same.")))
                continue
            forward = next(rankings)
            backward = next(rankings)
            if forward.failure or backward.failure:
                runtime.count(f"reward/{self.label}/unranked")
                continue
            for turn in group:
                position = order.index(json.dumps(transcripts[turn]))
                grades[turn] = _mean_of_rankings(forward, backward, position, len(order))
        return grades

    def _messages(self, task: Task, form: str, shown: dict[str, Any]) -> Messages:
        """`form` describes the verdict's field in the judge's JSON answer, and `shown` holds what it grades."""
        if isinstance(self.rubric, str):
            rubric = self.rubric
        else:
            rubric = "\n".join(f"{number}. {criterion}" for number, criterion in enumerate(self.rubric, 1))
        material: dict[str, Any] = {"prompt": task.prompt}
        if task.tools:
            material["tools"] = task.tools
        if self.show_answer and task.answer is not None:
            material["reference_answer"] = task.answer
        messages = verdicts.judge_messages(rubric, f'{{"reason": "...", {form}}}', material | shown)
        if self.show_images:
            return messages
        return [message | {"content": without_images(message["content"], "[image]")} for message in messages]

    def _ask(self, questions: list[Question]) -> list[Judgement]:
        if not questions:
            return []
        if self.url is None:
            return self._ask_local_model(questions, self._token_limits)
        return in_threads(self._ask_server, questions, threads=self.concurrency)

    def _rule_out_an_outage(self, questions: list[Question], grades: list[Judgement]) -> list[Judgement]:
        """Asks each failed question again, alone. The server must be giving verdicts before and after a failure."""
        if self.url is None or not any(grade.failure for grade in grades):
            return grades
        answered = [question for question, grade in zip(questions, grades, strict=True) if not grade.failure]
        control = answered[0] if answered else self._score_question(Task("control", "Say hello."), "Hello.")

        def require_a_verdict() -> None:
            failure = self._ask_server(control).failure
            if failure:
                raise self._outage(failure)

        require_a_verdict()
        confirmed = list(grades)
        for index, question in enumerate(questions):
            if grades[index].failure:
                confirmed[index] = self._ask_server(question, once=True)
            if confirmed[index].failure:
                require_a_verdict()
        return confirmed

    def _ask_server(self, question: Question, once: bool = False) -> Judgement:
        """A failure that no completion can cause ends the run. With `once`, only a busy server is asked again."""
        last_answer = ""

        def attempt(failures: int) -> Judgement:
            nonlocal last_answer
            try:
                last_answer, truncated = self._complete(question.messages)
            except Unavailable as error:
                if error.busy or not once:
                    raise
                return Judgement(None, last_answer, str(error))
            grade = self._read(question, last_answer, truncated)
            if grade.failure and not grade.cut_off and not once:
                raise Unavailable(grade.failure)
            return grade

        try:
            grade, _ = with_retries(attempt, self.retries, self.wait)
        except Unavailable as error:
            if error.busy:
                raise self._outage(str(error)) from error
            return Judgement(None, last_answer, str(error))
        except HttpError as error:
            if error.status not in STATUSES_ABOUT_ONE_REQUEST:
                key = self.config_key
                fix = f"Check {key}.url and .model, and name the variable that holds its key in {key}.key_variable."
                raise RlplugError(f"The judge's server refuses: {error}. {fix}") from error
            return Judgement(None, last_answer, str(error))
        return grade

    def _complete(self, messages: Messages) -> tuple[str, bool]:
        """The server's answer, and whether it was cut off even under the last limit."""
        messages = [message | {"content": openai_content(message["content"])} for message in messages]
        for limit in self._token_limits:
            reply = self._post(messages, limit)
            try:
                choice = reply["choices"][0]
                answer = _text_of(choice["message"])
            except (LookupError, TypeError, AttributeError) as error:
                raise Unavailable(f"the server's answer is no chat completion: {reply!r:.200}") from error
            if choice.get("finish_reason") != "length":
                return answer, False
        return answer, True

    def _post(self, messages: Messages, limit: int) -> Any:
        """OpenAI's reasoning models refuse `max_tokens` and a temperature, which other servers need.

        A gateway may serve such a model under any name, so only its refusal tells.
        """
        base_url = str(self.url).rstrip("/").removesuffix("/chat/completions")
        key = _api_key(base_url, self.key_variable)

        def post(**sampling: int) -> Any:
            fields = {"model": self.model, "messages": messages, **sampling, **self.request_kwargs}
            body = {name: value for name, value in fields.items() if value is not None}
            return request_json(f"{base_url}/chat/completions", body, timeout=self.timeout, key=key)

        if not self._is_reasoning_model:
            try:
                return post(max_tokens=limit, temperature=0)
            except HttpError as error:
                if error.status != 400 or not re.search("max_tokens|max_completion_tokens|temperature", str(error)):
                    raise
        reply = post(max_completion_tokens=limit)
        self._is_reasoning_model = True  # Only now, since a refusal of a long prompt may name those fields too.
        return reply

    def _outage(self, cause: str) -> RlplugError:
        return RlplugError(
            f"The judge '{self.label}' gives no verdict: {cause}. "
            f"Check its server and the options of {self.config_key}, then continue with resume=true."
        )

    def _ask_local_model(self, questions: list[Question], limits: Sequence[int]) -> list[Judgement]:
        """Asks under the first of the token limits, and then under the others for answers that were cut off."""
        context_length = self._tokenizer.context_length or math.inf
        grades = [Judgement(None, "", "the question exceeds the judge's context")] * len(questions)
        requests = {}
        for index, question in enumerate(questions):
            prompt_ids = self._encode(question.messages)
            room = int(min(limits[0], context_length - len(prompt_ids)))
            if room > 0:
                requests[index] = Request(Task("judge", ""), prompt_ids, Sampling(room, temperature=0.0))
        turns = self._sample_local_model(list(requests.values()))

        reader = CompletionReader(self._tokenizer)
        again = []
        for index, request in requests.items():
            turn = turns[request]
            # `opening` is the reasoning tag, such as <think>, with which a chat template may end the prompt.
            grades[index] = self._read(questions[index], reader.opening(turn) + reader.text(turn), turn.truncated)
            if turn.truncated and len(turn.ids) == limits[0] and len(limits) > 1:
                again.append(index)
        if again:
            longer = self._ask_local_model([questions[index] for index in again], limits[1:])
            for index, grade in zip(again, longer, strict=True):
                grades[index] = grade
        return grades

    def _encode(self, messages: Messages) -> list[int]:
        try:
            return list(self._tokenizer.encode(messages))
        except RlplugError as error:
            fix = f" Or set {self.config_key}.show_images=false." if images_in(messages) else ""
            raise RlplugError(f"The judge '{self.label}' cannot read its prompt. {error}{fix}") from error

    def _sample_local_model(self, requests: list[Request]) -> dict[Request, Turn]:
        turns: dict[Request, Turn] = {}
        try:
            for sampling in dict.fromkeys(request.sampling for request in requests):  # A batch has one token limit.
                batch = [request for request in requests if request.sampling == sampling]
                turns.update(zip(batch, self._network.sample_queue(batch, self.concurrency), strict=True))
        finally:
            self._network.drop_kv_cache()
        return turns

    def _read(self, question: Question, answer: str, truncated: bool) -> Judgement:
        if truncated:
            return Judgement(None, answer, f"its answer was cut off. Raise {self.config_key}.max_tokens", cut_off=True)
        try:
            # A verdict that also occurs in a graded completion is refused, since the policy may have planted it.
            verdict = verdicts.final_verdict(answer, question.transcripts)
            return Judgement(question.read(verdict), answer)
        except Unreadable as error:
            return Judgement(None, answer, f"its answer cannot be read, since {error}")


def _text_of(message: dict[str, Any]) -> str:
    """A message's text. Some servers give a reasoning model's as parts, among which is the reasoning."""
    content = message.get("content") or message.get("refusal") or ""
    if isinstance(content, list):
        return "".join(part["text"] for part in content if part["type"] == "text")
    return str(content)


def _api_key(url: str, variable: str | None) -> str | None:
    """The key to send to `url`. Unless the user names it, `OPENAI_API_KEY` goes only where OpenAI's client sends it."""
    if variable:
        return os.environ.get(variable)
    address = urlsplit(url.lower())
    meant_for = urlsplit((os.environ.get("OPENAI_BASE_URL") or OPENAI_URL).lower())
    if (address.scheme, address.netloc) == (meant_for.scheme, meant_for.netloc):
        return os.environ.get("OPENAI_API_KEY")
    return None


def _mean_of_rankings(forward: Judgement, backward: Judgement, position: int, count: int) -> Judgement:
    """The grade of the completion that was shown at `position` among `count`, and then at the mirrored position."""
    mirrored = count - 1 - position
    reasons = f"As number {position + 1}: {forward.reasons}\n\nAs number {mirrored + 1}: {backward.reasons}"
    return Judgement((forward.value[position] + backward.value[mirrored]) / 2, reasons)
