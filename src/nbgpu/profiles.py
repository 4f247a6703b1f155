"""A profile: running, finished or loaded."""

from __future__ import annotations

import hashlib
import os
import sys
from collections.abc import Mapping
from dataclasses import asdict
from datetime import datetime, timezone
from types import TracebackType
from typing import Any

import nbgpu
from nbgpu import saving
from nbgpu.analysis.summary import Summary
from nbgpu.model import visibility
from nbgpu.model.errors import NbgpuError, first_line
from nbgpu.model.findings import Finding, by_importance
from nbgpu.model.recording import Recording
from nbgpu.model.records import Header, Status
from nbgpu.model.units import shorten
from nbgpu.recording import runs, store
from nbgpu.recording.recorder import Recorder
from nbgpu.views import profile_card, text
from nbgpu.views.chart import Charter

SUFFIXES = (".nbgpu",)
DEFAULT_INTERVAL_S = 0.1
_INTERVALS_S = (0.01, 3600.0)


class Profile:
    def __init__(self, recording: Recording, recorder: Recorder | None = None) -> None:
        self._recording, self._recorder = recording, recorder
        self._entered = recorder is None
        self._final: Summary | None = None

    def __enter__(self) -> Profile:
        if self._entered or self._recorder is None:
            raise NbgpuError("A profile records once. Call nbgpu.profile() again for a new one.")
        self._entered = True
        self._recorder.start()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._finish(*_outcome(error))

    @property
    def findings(self) -> list[Finding]:
        """Most important first."""
        return by_importance(self._recording.findings)

    def to_dict(self) -> dict[str, Any]:
        summary, header = self._summary, self._recording.header
        return {
            "format": header.format,
            "id": header.id,
            "name": header.name,
            "tags": dict(header.tags),
            "started_at": header.started_at,
            "status": self._recording.status,
            "error": self._recording.end.error if self._recording.end else None,
            "duration_s": summary.duration_s,
            "interval_s": header.interval_s,
            "samples": summary.samples,
            "environment": summary.environment,
            "gpus": [asdict(gpu) for gpu in summary.gpus],
            "hosts": [asdict(host) for host in summary.hosts],
            "phases": [],
            "lines": [],
            "findings": [asdict(finding) for finding in self.findings],
            "unavailable": [asdict(entry) for entry in summary.unavailable],
        }

    def save(self, file: str | os.PathLike[str]) -> None:
        """The whole recording."""
        saving.write(saving.destination(file, SUFFIXES), bytes(self._recording.raw), private=True)

    @property
    def _summary(self) -> Summary:
        summary = self._final or Summary(self._recording)
        self._final = summary if self._recording.end else None
        return summary

    def _finish(self, status: Status, error: str | None) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder is None:
            return
        try:
            recorder.stop(status, error)
        except Exception as failure:
            print(f"nbgpu could not finish this profile: {first_line(failure)}", file=sys.stderr)
        finally:
            runs.remember(self._recording, recorder.path)

    def _discard(self) -> None:
        recorder, self._recorder = self._recorder, None
        if recorder:
            recorder.discard()

    def __repr__(self) -> str:
        if not self._entered:
            return "<nbgpu profile, not started: use it in a `with` statement>"
        summary = self._summary
        return text.render([*profile_card.top(summary, self.findings), *profile_card.bottom(summary)])

    def _ipython_display_(self) -> None:
        from nbgpu.views import frontend

        if not self._entered:
            print(self)
            return
        summary = self._summary
        chart = Charter(self._recording).chart(summary)
        frontend.show(profile_card.top(summary, self.findings), chart, profile_card.bottom(summary))


def prepare(
    name: str | None,
    *,
    subject: str,
    gpus: visibility.GpuList | None = None,
    interval: float | None = None,
    tags: Mapping[str, object] | None = None,
    code: str | None = None,
) -> Profile:
    """Check the options and warm up the sampler. The profile starts when it is entered."""
    if name is not None and not isinstance(name, str):
        raise NbgpuError(f"A profile's name must be text, not {name!r}.")
    low, high = _INTERVALS_S
    if interval is not None and not (isinstance(interval, (int, float)) and low <= interval <= high):
        raise NbgpuError(f"The interval must be between {low:g} and {high:g} seconds, not {interval!r}.")
    if tags is not None and not isinstance(tags, Mapping):
        raise NbgpuError(f"Tags must be a dict such as {{'model': 'resnet18'}}, not {tags!r}.")
    header = Header(
        id=store.new_id(),
        started_at=datetime.now(timezone.utc).isoformat(timespec="microseconds"),
        name=name,
        tags={str(key): str(value) for key, value in (tags or {}).items()},
        interval_s=float(interval or DEFAULT_INTERVAL_S),
        subject=subject,
        code_hash=None if code is None else _code_hash(code),
        nbgpu_version=nbgpu.__version__,
    )
    recorder = Recorder(header, gpus=visibility.parse_list(gpus), may_fold=interval is None)
    return Profile(recorder.recording, recorder)


def _code_hash(code: str) -> str:
    return hashlib.sha256(code.strip().encode(errors="replace")).hexdigest()[:12]


def _outcome(error: BaseException | None) -> tuple[Status, str | None]:
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return "ok", None
    # ipykernel interrupts a cell that awaits by cancelling it.
    if isinstance(error, KeyboardInterrupt) or type(error).__name__ == "CancelledError":
        return "interrupted", None
    return "error", shorten(first_line(error), 1000)
