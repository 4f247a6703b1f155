"""What the sampler needs of a sensor."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from nbgpu.model.records import Counter


class Unreadable(Exception):
    """A reading that could not be taken. The message is the reason that the user sees."""

    def __init__(self, reason: str, code: int | None = None) -> None:
        super().__init__(reason)
        self.code = code


@dataclass
class Channel:
    """Metrics that one call reads. It may leave some out, and raises Unreadable where it has none."""

    metrics: tuple[str, ...]
    read: Callable[[], Mapping[str, float]]
    every_s: float = 0.0
    """The shortest time between readings; 0 is every tick."""

    @classmethod
    def single(cls, metric: str, read: Callable[[], float], every_s: float = 0.0) -> Channel:
        return cls((metric,), lambda: {metric: read()}, every_s)


class Sensor:
    """One GPU, or the host. Each is read on a thread of its own. Times are `time.perf_counter()` readings."""

    device = ""
    scope = "host"

    def __init__(self) -> None:
        self.channels: list[Channel] = []
        self.missing: dict[str, str] = {}
        """Metrics known to be absent, with the reason."""

    def open(self) -> list[Counter]:
        """Just before the profile starts. May wait briefly."""
        return []

    def start(self) -> None:
        """At the moment that the profile starts."""

    def tick(self) -> list[Counter]:
        return []

    def close(self, ended: float) -> list[Counter]:
        """Just after the profile ended. May wait briefly."""
        return []


def system_path(path: str) -> Path:
    """A file under /proc, /sys or /dev. The tests move the root."""
    return Path(os.environ.get("_NBGPU_SYSTEM_ROOT", "/"), path.lstrip("/"))


def read_text(path: Path) -> str | None:
    try:
        return path.read_bytes().decode(errors="replace")
    except OSError:
        return None
