"""JAX."""

from __future__ import annotations

import sys
from typing import Any

from nbgpu.frameworks.base import Framework, Matrix


def _device_name(device: Any) -> str:
    platform = device.platform.lower()
    if platform == "cpu":
        return "cpu"
    if platform == "metal":
        return "mps:0"
    kind = next((kind for kind in ("cuda", "rocm") if kind in device.client.platform_version.lower()), "gpu")
    return f"{kind}:{device.id}"


class Jax(Framework):
    name, title = "jax", "JAX"

    def _gpus(self) -> list[Any]:
        return [device for device in self.module.local_devices() if device.platform.lower() not in ("cpu", "tpu")]

    def accelerators(self) -> list[str]:
        return [_device_name(device) for device in self._gpus()]

    def compute(self, op: str, left: Matrix, right: Matrix, device: str) -> tuple[Matrix, str]:
        jax = self.module
        if device == "cpu":
            target = jax.devices("cpu")[0]
        else:
            # With no GPU, asking for that backend raises JAX's own explanation.
            target = (self._gpus() or jax.devices("gpu"))[int(device.partition(":")[2])]
        with jax.default_device(target):
            a, b = (jax.device_put(jax.numpy.array(m, "float32"), target) for m in (left, right))
            if op == "convolution":
                result = jax.lax.conv(a[None, None], b[None, None], (1, 1), "VALID")[0, 0]
            else:
                result = a @ b if op == "matmul" else a * b
        return result.tolist(), _device_name(next(iter(result.devices())))

    def in_use(self) -> bool:
        return bool(sys.modules["jax._src.xla_bridge"].backends_are_initialized())

    def holds_gpu_data(self) -> bool:
        gpus = self._gpus() if self.in_use() else []
        return any((device.memory_stats() or {}).get("peak_bytes_in_use") for device in gpus)

    def synchronize(self) -> None:
        # JAX has no wait for a whole device, only for arrays.
        for array in self.module.live_arrays():
            if not array.is_deleted():
                array.block_until_ready()
