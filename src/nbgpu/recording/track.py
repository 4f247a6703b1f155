"""One sensor's part in a profile. Its own thread does the slow work at the edges, and a Ticker the rest."""

from __future__ import annotations

import threading
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

from nbgpu.model.errors import first_line
from nbgpu.model.findings import Unavailable
from nbgpu.model.records import Counter
from nbgpu.recording.fold import fold, ticks_per_row
from nbgpu.recording.log import Log
from nbgpu.sensors.base import Channel, Sensor, Unreadable
from nbgpu.sensors.inventory import NO_ANSWER

_FAILURES_BEFORE_BACKOFF = 3
_RETRY_S = 2.0
_LONGEST_SILENCE_TICKS = 100


@dataclass
class Clock:
    """The span of a profile, in `time.perf_counter()` readings."""

    interval_s: float
    may_fold: bool
    ticks_per_row: int
    origin: float = 0.0
    ended: float = float("inf")
    started: threading.Event = field(default_factory=threading.Event)
    stopped: threading.Event = field(default_factory=threading.Event)


@dataclass
class _State:
    channel: Channel
    due: float = 0.0
    failures: int = 0
    reason: str = ""


class Track(threading.Thread):
    def __init__(self, sensor: Sensor, log: Log, clock: Clock) -> None:
        super().__init__(daemon=True)
        self.ready = threading.Event()
        self._sensor, self._log, self._clock = sensor, log, clock
        self._states = [_State(channel) for channel in sensor.channels]
        self._ticks: list[dict[str, float]] = []
        self._last_seen: dict[str, float] = {}
        self._busy_since: float | None = time.perf_counter()
        self._final = False
        self._turn = threading.Lock()
        self._turn.acquire()

    def busy_for(self) -> float:
        """How long the sensor has kept this thread waiting."""
        since = self._busy_since
        return 0.0 if since is None else time.perf_counter() - since

    def run(self) -> None:
        clock = self._clock
        opening = self._sensor.open()
        self._states = [_State(channel) for channel in self._sensor.channels]  # opening may add some
        self._busy_since = None
        self.ready.set()
        clock.started.wait()
        self._sensor.start()
        self._write_counters(opening)
        self._tick()
        self._turn.release()
        clock.stopped.wait()
        self._turn.acquire()
        self._tick(final=True)
        self._final = True
        self._write_counters(self._sensor.close(clock.ended))

    def tick(self) -> None:
        """Does nothing before the start, after the end, or while a call is still under way."""
        if self._turn.acquire(blocking=False):
            self._tick()
            self._turn.release()

    def unavailable(self) -> list[Unavailable]:
        """What was never read, or not to the end. Asked once the track has had its time to finish."""
        reasons = {metric: why for metric, why in self._sensor.missing.items() if metric not in self._last_seen}
        hung = self.is_alive()
        if hung and self._final:
            reasons["gpu_energy_counter"] = f"at the end, {NO_ANSWER}"
        for state in self._states:
            for metric in state.channel.metrics:
                if hung and not self._final:
                    reasons[metric] = self._since(metric) + NO_ANSWER
                elif state.failures >= _FAILURES_BEFORE_BACKOFF or (state.failures and metric not in self._last_seen):
                    reasons[metric] = self._since(metric) + state.reason
                elif metric not in self._last_seen:
                    reasons.setdefault(metric, "the run was too short for a reading")
        return [Unavailable(metric, self._sensor.scope, reason) for metric, reason in reasons.items()]

    def _since(self, metric: str) -> str:
        return f"after {self._last_seen[metric]:.1f} s, " if metric in self._last_seen else ""

    def _tick(self, final: bool = False) -> None:
        clock = self._clock
        now = self._busy_since = time.perf_counter()
        values: dict[str, float] = {}
        soon = now + clock.interval_s / 2
        for state in self._states:
            if final or soon >= state.due:
                self._read(state, now, values)
        self._ticks.append(values)
        if values or final:
            t = max(0.0, min(time.perf_counter(), clock.ended) - clock.origin)
            self._last_seen.update(dict.fromkeys(values, t))
            first = t < clock.interval_s / 2
            if (
                first
                or final
                or not clock.may_fold
                or len(self._ticks) >= max(clock.ticks_per_row, ticks_per_row(t, clock.interval_s))
            ):
                if row := fold(self._ticks):
                    self._log.row(self._sensor.device, t, row, len(self._ticks))
                self._ticks = []
        elif len(self._ticks) > _LONGEST_SILENCE_TICKS and not any(self._ticks):
            self._ticks = []
        if not final:
            self._write_counters(self._sensor.tick())
        self._busy_since = None

    def _read(self, state: _State, now: float, values: dict[str, float]) -> None:
        try:
            values.update(state.channel.read())
        except Exception as error:
            state.failures += 1
            state.reason = str(error) if isinstance(error, Unreadable) else first_line(error)
            state.due = now + (_RETRY_S if state.failures >= _FAILURES_BEFORE_BACKOFF else 0.0)
        else:
            state.failures, state.due = 0, now + state.channel.every_s

    def _write_counters(self, counters: Iterable[Counter]) -> None:
        for counter in counters:
            record = Counter(**vars(counter))
            record.t, record.slack_s = round(counter.t - self._clock.origin, 4), round(counter.slack_s, 4)
            self._log.add(record)
