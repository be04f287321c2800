"""TensorBoard's event file. It has one event for each step, with that step's metrics and completions."""

import re
import struct
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import yaml

from rlplug import Config, Runtime, hookimpl
from rlplug.builtin.trackers.base import (
    BuiltInTracker,
    Metrics,
    Sample,
    flat_config,
    recorded_steps,
    reported_config,
    require_package,
)

PREFIX = "events.out.tfevents."
_HEADER = struct.Struct("<QI")
"""A record starts with the length of its event, and a checksum of that. It ends with a checksum of the event."""
_CHECKSUM_BYTES = 4


@dataclass
class TensorBoard(BuiltInTracker):
    """TensorBoard, in the run's folder `tensorboard`. Open it with `tensorboard --logdir runs`.

    The config is under Text and HParams, and completions are under Text. Scalars are kept as float32. A resumed run
    writes its event file anew, without the steps that came after its checkpoint.
    """

    _file: BinaryIO | None = field(default=None, init=False, repr=False)

    def check(self, config: Config) -> None:
        super().check(config)
        require_package("tensorboard", extra="tensorboard")

    @hookimpl
    def rlplug_run_start(self, runtime: Runtime) -> None:
        """Writes a new file with the steps so far, in place of the old one.

        TensorBoard has a marker for steps that a restart has dropped, but not all its readers heed it.
        """
        folder = runtime.run_dir / "tensorboard"
        folder.mkdir(exist_ok=True)
        old_files = sorted(folder.glob(f"{PREFIX}*.rlplug"))
        steps = recorded_steps(runtime.run_dir)
        kept = _records_that_agree(old_files[-1], steps) if old_files else {}
        draft = folder / ".draft"
        file = draft.open("wb")
        self._file = file
        self._write(file_version="brain.Event:2")
        self._write(summary=_config_summary(reported_config(runtime.run_dir)))
        for step, metrics in steps.items():
            if step in kept:
                file.write(kept[step])
            else:
                self.report(metrics, samples=[])
        file.flush()
        draft.rename(folder / f"{PREFIX}{time.time():.6f}.rlplug")
        for old in old_files:
            old.unlink()

    def report(self, metrics: Metrics, samples: Sequence[Sample]) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary

        summary = Summary()
        for name, value in _scalars(metrics).items():
            summary.value.add(tag=name, simple_value=value)
        by_set = defaultdict(list)
        for sample in samples:
            by_set[sample.set].append(_as_markdown(sample))
        for name, texts in by_set.items():
            summary.MergeFrom(_text_summary(f"completions/{name}", "\n\n".join(texts)))
        self._write(step=int(metrics["step"]), summary=summary)

    def close(self) -> None:
        if self._file is not None:
            file, self._file = self._file, None
            file.close()

    def _write(self, **fields: Any) -> None:
        """At once, and not in TensorBoard's thread, so that a step is on disk before its checkpoint."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        if self._file is not None:
            RecordWriter(self._file).write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._file.flush()


def _scalars(metrics: Metrics) -> dict[str, float]:
    """TensorBoard's scalars are float32."""
    with np.errstate(over="ignore"):
        return {name: float(np.float32(value)) for name, value in metrics.items() if name != "step"}


def _records_that_agree(file: Path, steps: Mapping[int, Metrics]) -> dict[int, bytes]:
    """By step, the file's records that have the metrics which the run has kept for that step."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    kept = {}
    for record in _records(file.read_bytes()):
        try:
            event = Event.FromString(record[_HEADER.size : -_CHECKSUM_BYTES])
        except DecodeError:  # The machine went down as it wrote. The steps from here on are made from their metrics.
            break
        scalars = {value.tag: value.simple_value for value in event.summary.value if value.HasField("simple_value")}
        if event.step in steps and scalars == _scalars(steps[event.step]):
            kept[event.step] = record
    return kept


def _records(content: bytes) -> Iterator[bytes]:
    """The whole records. TensorBoard's own reader and writer take a second for each megabyte's checksums."""
    start = 0
    while start + _HEADER.size <= len(content):
        length, _ = _HEADER.unpack_from(content, start)
        end = start + _HEADER.size + length + _CHECKSUM_BYTES
        if end <= len(content):
            yield content[start:end]
        start = end


def _config_summary(config: Mapping[str, Any]) -> Any:
    """The config as text, and as a row for the tab HParams."""
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    summary = _text_summary("config", _verbatim(yaml.safe_dump(config, sort_keys=False, allow_unicode=True)))
    summary.MergeFrom(hparams_pb(flat_config(config)))
    return summary


def _text_summary(tag: str, markdown: str) -> Any:
    from tensorboard.plugins.text.summary_v2 import text_pb

    return text_pb(tag, markdown)


def _as_markdown(sample: Sample) -> str:
    about = f"task: {sample.task}\nrole: {sample.role}\nreward: {sample.reward}"
    return "\n\n".join(
        ["---", _verbatim(about), "Prompt", _verbatim(sample.prompt), "Completion", _verbatim(sample.completion)]
    )


def _verbatim(text: str) -> str:
    """A block of code, since TensorBoard reads text as Markdown. Its fence is longer than any in the text."""
    # Its Markdown reader drops these characters, which would join the backticks around them.
    text = re.sub(r"[\0\x02\x03]", lambda found: repr(found[0])[1:-1], text)
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}\n{text}\n{fence}"
