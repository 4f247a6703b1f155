"""The thread that reads the sensors in turn. Waking a thread costs more than a reading, so they share one."""

from __future__ import annotations

import threading
import time

from nbgpu.recording.log import Log
from nbgpu.recording.track import Clock, Track

_STUCK_S = 0.3


class Ticker(threading.Thread):
    def __init__(self, tracks: list[Track], log: Log, clock: Clock) -> None:
        super().__init__(daemon=True)
        self.tracks = tracks
        self._log, self._clock = log, clock
        self._current: Track | None = None
        self._running = threading.Lock()  # waiting on a lock costs half as much as waiting on an Event
        self._running.acquire()

    def run(self) -> None:
        interval, origin = self._clock.interval_s, self._clock.origin
        while not self._running.acquire(timeout=interval - (time.perf_counter() - origin) % interval):
            if self._clock.stopped.is_set():  # for a ticker that was started just as the others were stopped
                return
            for track in self.tracks[:]:
                self._current = track
                track.tick()
            self._current = None
            self._log.flush()

    def stop(self) -> None:
        if self._running.locked():
            self._running.release()

    def stuck_on(self) -> Track | None:
        track = self._current
        return track if track and track.busy_for() > _STUCK_S else None
