"""Samples one NVIDIA GPU."""

from __future__ import annotations

import contextlib
import time
from functools import partial

from nbgpu.model.devices import Gpu
from nbgpu.model.records import Counter
from nbgpu.sensors import inventory, nvml
from nbgpu.sensors.base import Channel, Sensor, Unreadable
from nbgpu.sensors.counter import EnergyCounter
from nbgpu.sensors.gpm import ACTIVITY_IDS, Activity
from nbgpu.sensors.tree import ProcessTree

_FASTEST_POWER_S = 0.05
"""Polled faster than this, drivers give spurious errors and zeros."""


class GpuSensor(Sensor):
    def __init__(self, gpu: Gpu, handle: nvml.Handle, tree: ProcessTree, wait: bool) -> None:
        super().__init__()
        self.device, self.scope = gpu.key, gpu.label
        self._gpu, self._tree = gpu, tree
        self._counter = EnergyCounter(handle, gpu, wait)
        self._handle = handle
        self._holders = [handle]
        """Where memory and processes are read: the GPU, or under MIG its instances."""
        self._found_self = False
        self._others: set[int] = set()
        self._stamp_us = 0
        self._activity: Activity | None = None
        self.channels = [
            Channel.single("gpu_util", partial(nvml.utilization, handle)),
            Channel.single("gpu_memory", lambda: sum(nvml.memory(holder).used for holder in self._holders)),
            Channel.single("gpu_power", partial(nvml.power, handle), _FASTEST_POWER_S),
            Channel(("gpu_own_memory",), self._processes, 0.5),
            Channel((), self._others_utilization, 1.0),
            Channel.single("gpu_sm_clock", partial(nvml.clock, handle, nvml.SM_CLOCK), 1.0),
            Channel.single("gpu_throttle", partial(nvml.clock_events, handle), 0.5),
            Channel.single("gpu_temperature", partial(nvml.temperature, handle), 1.0),
        ]
        self.missing["gpu_own_memory"] = (
            "the driver lists no memory under this process: it holds none, or PIDs are hidden (containers, Windows)"
        )

    def open(self) -> list[Counter]:
        if self._gpu.capability >= (9, 0):
            try:
                self._activity = Activity(self._handle)
                self.channels.append(Channel(tuple(ACTIVITY_IDS), self._activity.read, 1.0))
            except Unreadable as error:
                self.missing.update(dict.fromkeys(ACTIVITY_IDS, str(error)))
        mine = {part.uuid for part in self._gpu.mig_instances or [] if part.cuda_ordinal is not None}
        if mine:
            with contextlib.suppress(Unreadable):
                instances = inventory.mig_handles(self._handle)
                self._holders = [each for each in instances if nvml.text("DeviceGetUUID", each) in mine]
        try:
            return [self._counter.open()]
        except Unreadable as error:
            self.missing["gpu_energy_counter"] = str(error)
            return []

    def start(self) -> None:
        self._stamp_us = int(time.time() * 1e6)

    def tick(self) -> list[Counter]:
        return self._counter.tick()

    def close(self, ended: float) -> list[Counter]:
        if self._activity:
            self._activity.close()
        try:
            return self._counter.close(ended)
        except Unreadable as error:
            self.missing["gpu_energy_counter"] = f"at the end, {error}"
            return []

    def _processes(self) -> dict[str, float]:
        held = {pid: size for holder in self._holders for pid, size in nvml.processes(holder).items()}
        if held.keys() - self._tree.members.keys() - self._tree.strangers - self._others:
            self._tree.refresh()
        own = {pid: size for pid, size in held.items() if pid in self._tree.members}
        self._found_self = self._found_self or bool(own)
        self._others = held.keys() - own.keys()
        values: dict[str, float] = {}
        if self._found_self and None not in own.values():
            values["gpu_own_memory"] = sum(filter(None, own.values()))
        # In a container the list can hold the host's PIDs, and then an unknown one may be our own.
        if self._found_self or self._others <= self._tree.strangers:
            values["gpu_other_processes"] = len(self._others)
            if all(held[pid] is not None for pid in self._others):
                values["gpu_other_memory"] = sum(held[pid] or 0 for pid in self._others)
        return values

    def _others_utilization(self) -> dict[str, float]:
        others = self._others if self._found_self else self._others & self._tree.strangers
        if not others:
            return {}
        samples = nvml.process_utilization(self._handle, self._stamp_us)
        self._stamp_us = max((stamp for _, stamp, _ in samples), default=self._stamp_us)
        latest = {pid: percent for pid, _, percent in sorted(samples) if pid in others}
        return {"gpu_other_util": min(100.0, sum(latest.values()))}
