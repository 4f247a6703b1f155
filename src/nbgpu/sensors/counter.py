"""Reads a GPU's energy counter at the edges of a profile.

The counter advances in steps, so a plain read is stale by an unknown part of a step. Waiting for a step gives a value
and its time. On some boards every read drops energy, so between the edges the counter is read seldom.
"""

from __future__ import annotations

import contextlib
import time

from nbgpu.model.devices import Gpu
from nbgpu.model.power import draw_after_end, instant_window_s, power_window_s
from nbgpu.model.records import Counter
from nbgpu.sensors import nvml
from nbgpu.sensors.base import Unreadable

_POLL_S = 0.008
_LONGEST_STEP_S = 1.1
_USUAL_STEP_S = 0.1
_MID_EVERY_S = 10.0
_TOLERATED_DOUBT = 0.005
"""The share of a profile's energy that may rest on a guess at the power drawn after its end."""

_stuck: set[str] = set()
"""Counters that were seen not to advance. Later profiles do not wait for them."""


class EnergyCounter:
    def __init__(self, handle: nvml.Handle, gpu: Gpu, wait: bool) -> None:
        self._handle, self._gpu, self._device, self._wait = handle, gpu, gpu.key, wait
        self._opening_wait_s = 0.0
        self._opening: Counter | None = None
        self._last_read = 0.0

    def open(self) -> Counter:
        if self._device in _stuck:
            raise Unreadable("the energy counter does not advance")
        began = time.perf_counter()
        self._opening = self._edge("open")
        self._opening_wait_s = time.perf_counter() - began
        return self._opening

    def tick(self) -> list[Counter]:
        # Ever more seldom: these only bound what a reset or a crash can lose.
        if self._opening and time.perf_counter() - self._last_read >= max(
            _MID_EVERY_S, (self._last_read - self._opening.t) / 100
        ):
            with contextlib.suppress(Unreadable):
                return [self._unaligned("mid")]
        return []

    def close(self, ended: float) -> list[Counter]:
        if not self._opening:
            return []
        readings = [closing := self._edge("close")]
        # The closing value includes what was drawn between the profile's end and the step. Where that is unclear
        # and matters, one more step measures it, unless there is a fair estimate and the waits are already long.
        total, waited = closing.energy_j - self._opening.energy_j, closing.t - ended
        mean_w = total / max(closing.t - self._opening.t, _POLL_S)
        _, doubt, founded = draw_after_end(self._opening, closing, ended, mean_w)
        affordable = self._opening_wait_s + waited < _USUAL_STEP_S
        if self._wait and doubt * waited > _TOLERATED_DOUBT * total and (affordable or not founded):
            with contextlib.suppress(Unreadable):
                readings.append(self._next_step("after", closing.energy_j))
        return readings

    def _edge(self, role: str) -> Counter:
        try:
            reading = self._unaligned(role)
        except Unreadable:  # drivers fail a single read now and then
            time.sleep(_POLL_S)
            reading = self._unaligned(role)
        if self._wait:
            reading = self._next_step(role, reading.energy_j)
        for read, window_s in ((nvml.instant_power, instant_window_s), (nvml.power, power_window_s)):
            with contextlib.suppress(Unreadable):
                reading.power_w, reading.power_window_s = read(self._handle), window_s(self._gpu)
                break
        with contextlib.suppress(Unreadable):
            reading.util_pct = nvml.utilization(self._handle)
        return reading

    def _read(self) -> float:
        self._last_read = time.perf_counter()
        return nvml.energy(self._handle)

    def _unaligned(self, role: str) -> Counter:
        joules = self._read()
        return Counter(self._device, role, time.perf_counter() - _USUAL_STEP_S / 2, _USUAL_STEP_S / 2, joules)

    def _next_step(self, role: str, joules: float) -> Counter:
        give_up, reads = time.perf_counter() + _LONGEST_STEP_S, 2
        unchanged_at = self._last_read
        failure = None
        while time.perf_counter() < give_up:
            time.sleep(_POLL_S)
            reads += 1
            try:
                previous, joules = joules, self._read()
            except Unreadable as error:
                if failure:
                    raise
                failure = error
                continue
            if joules > previous:
                slack = (time.perf_counter() - unchanged_at) / 2
                return Counter(self._device, role, unchanged_at + slack, slack, joules, reads)
            unchanged_at = self._last_read
        _stuck.add(self._device)
        raise Unreadable("the energy counter does not advance")
