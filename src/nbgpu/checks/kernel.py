"""Looks at the process that asked for the check, without initialising CUDA in it or blocking on it."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from nbgpu import frameworks, libcuda
from nbgpu.deadline import gather
from nbgpu.model.facts import Kernel

_DEADLINE_S = 0.5


def look() -> Kernel:
    ipython = sys.modules.get("IPython")
    kernel = Kernel(in_notebook=bool(ipython and ipython.get_ipython()))
    calls: dict[str, Callable[[], Any]] = {each.name: each.holds_gpu_data for each in frameworks.imported()}
    if cuda := libcuda.loaded_driver():
        calls.update(uuids=lambda: libcuda.device_uuids(cuda), contexts=libcuda.devices_in_use)
    seen = {name: value for name, value in gather(calls, _DEADLINE_S).items() if not isinstance(value, Exception)}
    kernel.cuda_uuids = seen.get("uuids")
    kernel.context_uuids = list(seen.get("contexts", {}).values())
    kernel.gpu_frameworks = [name for name in frameworks.FRAMEWORKS if seen.get(name)]
    return kernel
