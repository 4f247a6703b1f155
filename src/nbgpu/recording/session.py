"""One profile, inside the sampler."""

from __future__ import annotations

import threading
import time
from pathlib import Path

from nbgpu.model.devices import Driver
from nbgpu.model.errors import NbgpuError
from nbgpu.model.findings import Unavailable
from nbgpu.model.records import Devices, End, Host, Status
from nbgpu.recording.discovery import discover
from nbgpu.recording.log import Log
from nbgpu.recording.order import Order
from nbgpu.recording.ticker import Ticker
from nbgpu.recording.track import Clock, Track
from nbgpu.sensors.cgroup import Cgroup
from nbgpu.sensors.gpu import GpuSensor
from nbgpu.sensors.host import HostSensor
from nbgpu.sensors.inventory import NO_ANSWER
from nbgpu.sensors.system import describe_system
from nbgpu.sensors.tree import ProcessTree

_OPEN_DEADLINE_S = 2.0
_CLOSE_DEADLINE_S = 2.4
"""Two steps of the slowest energy counter."""


class Session:
    def __init__(self, order: Order, tree: ProcessTree) -> None:
        self._order, self._tree = order, tree
        self.path = Path(order.path) if order.path else None
        self.log = Log(self.path, order.header_line.encode())
        self._clock = Clock(order.interval_s, order.may_fold, order.ticks_per_row)
        self._tracks: list[Track] = []
        self._ticker = Ticker([], self.log, self._clock)
        self._left_behind: list[Ticker] = []
        self._described = False
        self._refusal: NbgpuError | None = None
        self._finder = threading.Thread(target=self._find_gpus, daemon=True)

    def open(self) -> float:
        """Start sampling, and give the time that counts as 0. Raises NbgpuError for a GPU that is not there."""
        deadline = time.perf_counter() + _OPEN_DEADLINE_S
        self._tree.adopt(self._order.other_pids)
        self._finder.start()
        cgroup = Cgroup()
        system = describe_system(cgroup)
        self.log.add(Host(system))
        self._follow(
            Track(HostSensor(self._tree, cgroup, system, lambda: len(self._tracks) == 1), self.log, self._clock)
        )
        if self._order.origin is None:
            self._finder.join(max(0.0, deadline - time.perf_counter()))
            for track in list(self._tracks):
                track.ready.wait(max(0.0, deadline - time.perf_counter()))
        self._clock.origin = self._order.origin or time.perf_counter()
        self._clock.started.set()
        self._ticker.start()
        if self._refusal:
            self.discard()
            raise self._refusal
        return self._clock.origin

    def close(self, ended: float, status: Status, error: str | None = None) -> None:
        self._stop(ended)
        if not self._described:
            self._describe(Devices(Driver(error=NO_ANSWER, hung=True), [], NO_ANSWER))
        for track in list(self._tracks):
            for entry in track.unavailable():
                self.log.add(entry)
        self.log.add(End(round(max(0.0, ended - self._clock.origin), 6), status, error))
        self.log.close()

    def rescue(self) -> None:
        """If a sensor keeps the ticker waiting, leave that one with it and give the others a new ticker."""
        slow = self._ticker.stuck_on()
        if slow and len(self._ticker.tracks) > 1:
            old, self._ticker = self._ticker, Ticker(self._ticker.tracks, self.log, self._clock)
            old.tracks = [slow]
            self._ticker.tracks.remove(slow)
            self._left_behind.append(old)
            self._ticker.start()

    def discard(self) -> None:
        self.log.close(keep=False)
        self._stop(time.perf_counter())

    @property
    def stuck(self) -> bool:
        """After the end: whether a thread is still inside the driver."""
        return self._finder.is_alive() or any(track.is_alive() for track in self._tracks)

    def _stop(self, ended: float) -> None:
        self._finder.join(max(0.0, self._clock.origin + 0.5 - time.perf_counter()))
        self._clock.ended = ended
        self._clock.stopped.set()
        for ticker in [self._ticker, *self._left_behind]:
            ticker.stop()
        now = time.perf_counter()
        for track, deadline in [(track, now + _CLOSE_DEADLINE_S - track.busy_for()) for track in self._tracks]:
            track.join(max(0.0, deadline - time.perf_counter()))
        if self._ticker.is_alive():
            self._ticker.join(0.1)

    def _follow(self, track: Track) -> None:
        track.start()
        self._tracks.append(track)
        self._ticker.tracks.append(track)

    def _describe(self, devices: Devices) -> None:
        self._described = True
        self.log.add(devices)
        if devices.absent:
            self.log.add(Unavailable("gpu", "host", devices.absent))

    def _find_gpus(self) -> None:
        try:
            devices, handles = discover(self._order)
        except NbgpuError as error:
            self._refusal = error
            devices, handles = Devices(Driver(), [], str(error).rstrip(".")), {}
        if self._clock.stopped.is_set():
            return
        self._describe(devices)
        for gpu in devices.gpus:
            if gpu.index in handles:
                sensor = GpuSensor(gpu, handles[gpu.index], self._tree, wait=self._order.origin is None)
                self._follow(Track(sensor, self.log, self._clock))
            else:
                self.log.add(Unavailable("gpu", gpu.label, gpu.fault or NO_ANSWER))
