"""The public functions."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

from nbgpu import profiles, reports
from nbgpu.model import files
from nbgpu.model.errors import NbgpuError
from nbgpu.model.visibility import GpuList
from nbgpu.profiles import Profile
from nbgpu.recording import runs
from nbgpu.reports import Report

__all__ = ["NbgpuError", "check", "load", "profile"]


def check(*frameworks: str, gpus: GpuList | None = None, bench: bool = False) -> Report:
    """Describe the GPUs, and prove in child processes that the frameworks compute on them.

    With no framework named, those already imported are probed, or else all that are installed.
    `gpus` takes indices as nvidia-smi shows them, `cuda:N` or UUIDs. `bench` also times the idle GPUs.
    """
    return reports.run_check(frameworks, gpus, bench)


def profile(
    name: str | None = None,
    *,
    gpus: GpuList | None = None,
    interval: float | None = None,
    tags: Mapping[str, object] | None = None,
) -> Profile:
    """A profile to use in a `with` statement. `interval` is in seconds, 0.1 by default."""
    return profiles.prepare(name, gpus=gpus, interval=interval, tags=tags, subject="block")


def load(run: str | os.PathLike[str] | None = None) -> Profile | Report:
    """Open a recording or a saved report by its file, or the latest run with that id or name, or the latest of all."""
    if run is None:
        return Profile(runs.find(None).load())
    path = Path(os.path.expanduser(run))
    if not os.path.isfile(path):
        return Profile(runs.find(os.fspath(run)).load())
    return Profile(runs.read(path)) if files.is_recording(path) else reports.read(path)


def load_profile(run: str | os.PathLike[str] | None) -> Profile:
    found = load(run)
    if isinstance(found, Report):
        raise NbgpuError(f"{run} is a check report, not a recording. Open it with `nbgpu check --from`.")
    return found
