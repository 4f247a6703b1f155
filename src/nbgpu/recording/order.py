"""What the kernel asks the sampler to record."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass
class Order:
    header_line: str
    path: str | None
    interval_s: float
    may_fold: bool
    gpus: list[str] | None
    visible_devices: str | None
    device_order: str | None
    cuda_uuids: list[str] | None
    """The devices as CUDA numbers them in the kernel, if it is initialised there."""
    origin: float | None
    """When the profile began, if it cannot wait for the sampler. Then no sensor waits either."""
