"""Helpers for plugins, as public as the names in `rlplug`."""

from rlplug.interfaces.errors import unknown
from rlplug.interfaces.interrupts import in_threads, result_of
from rlplug.interfaces.replies import MalformedCall, ParsedReply, ToolCall
from rlplug.interfaces.secrets import mask_secrets
from rlplug.interfaces.teachers import hinted_prompt
from rlplug.runs.records import read_rollouts
from rlplug.toolkit.async_worker import AsyncWorker, SharedWorkerLost
from rlplug.toolkit.background_sampler import BackgroundSampler
from rlplug.toolkit.bonuses import estimate_with_bonus
from rlplug.toolkit.calls import Call, Outcome
from rlplug.toolkit.completions import Completions
from rlplug.toolkit.conversation import is_conversation, read_messages, read_tools
from rlplug.toolkit.critics import clipped_value_loss, fit_critic, generalised_advantages, minibatches
from rlplug.toolkit.divergences import generalised_jsd, log_teacher_kl, top_k_jsd
from rlplug.toolkit.episode_generator import EpisodeGenerator
from rlplug.toolkit.extraction import boxed_answer, boxed_answers, tagged_answer
from rlplug.toolkit.global_random import seed_globals, with_own_random_state
from rlplug.toolkit.gpus import visible_gpus
from rlplug.toolkit.http import HttpError, request_bytes, request_json
from rlplug.toolkit.image_tags import (
    content_parts,
    cut_text,
    data_uri,
    images_in,
    openai_content,
    with_data_uris,
    with_its_images,
    with_pil_images,
    without_images,
)
from rlplug.toolkit.image_values import image_source, is_image_part, read_image
from rlplug.toolkit.messages import name_tasks
from rlplug.toolkit.paths import existing_path
from rlplug.toolkit.pool import WorkerPool, equal_parts
from rlplug.toolkit.reasoning import CompletionReader, after_reasoning
from rlplug.toolkit.retries import Unavailable, with_retries
from rlplug.toolkit.row_source import RowSource
from rlplug.toolkit.rows import Row, file_rows, hub_rows
from rlplug.toolkit.standard_errors import mean_with_stderr, pass_rates
from rlplug.toolkit.targets import explain, load_target
from rlplug.toolkit.tool_calls import (
    ToolChat,
    template_obstacle,
    tool_calls_of,
    with_tool_instructions,
    without_tool_role,
)
from rlplug.toolkit.worker import ProcessLost, Worker, WorkerError, check_target

__all__ = [
    "AsyncWorker",
    "BackgroundSampler",
    "Call",
    "CompletionReader",
    "Completions",
    "EpisodeGenerator",
    "HttpError",
    "MalformedCall",
    "Outcome",
    "ParsedReply",
    "ProcessLost",
    "Row",
    "RowSource",
    "SharedWorkerLost",
    "ToolCall",
    "ToolChat",
    "Unavailable",
    "Worker",
    "WorkerError",
    "WorkerPool",
    "after_reasoning",
    "boxed_answer",
    "boxed_answers",
    "check_target",
    "clipped_value_loss",
    "content_parts",
    "cut_text",
    "data_uri",
    "equal_parts",
    "estimate_with_bonus",
    "existing_path",
    "explain",
    "file_rows",
    "fit_critic",
    "generalised_advantages",
    "generalised_jsd",
    "hinted_prompt",
    "hub_rows",
    "image_source",
    "images_in",
    "in_threads",
    "is_conversation",
    "is_image_part",
    "load_target",
    "log_teacher_kl",
    "mask_secrets",
    "mean_with_stderr",
    "minibatches",
    "name_tasks",
    "openai_content",
    "pass_rates",
    "read_image",
    "read_messages",
    "read_rollouts",
    "read_tools",
    "request_bytes",
    "request_json",
    "result_of",
    "seed_globals",
    "tagged_answer",
    "template_obstacle",
    "tool_calls_of",
    "top_k_jsd",
    "unknown",
    "visible_gpus",
    "with_data_uris",
    "with_its_images",
    "with_own_random_state",
    "with_pil_images",
    "with_retries",
    "with_tool_instructions",
    "without_images",
    "without_tool_role",
]
