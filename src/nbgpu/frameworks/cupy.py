"""CuPy."""

from __future__ import annotations

import importlib

from nbgpu import libcuda
from nbgpu.frameworks.base import Framework, Matrix


class CuPy(Framework):
    name, title = "cupy", "CuPy"

    @property
    def _kind(self) -> str:
        return "rocm" if self.module.cuda.runtime.is_hip else "cuda"

    def accelerators(self) -> list[str]:
        return [f"{self._kind}:{index}" for index in range(self.module.cuda.runtime.getDeviceCount())]

    def compute(self, op: str, left: Matrix, right: Matrix, device: str) -> tuple[Matrix, str]:
        cupy = self.module
        if device == "cpu":
            raise NotImplementedError("CuPy has no CPU device")
        with cupy.cuda.Device(int(device.partition(":")[2])):
            a, b = (cupy.array(m, "float32") for m in (left, right))
            if op == "convolution":
                result = importlib.import_module("cupyx.scipy.ndimage").correlate(a, b)[1:, 1:]
            else:
                result = a @ b if op == "matmul" else a * b
            return result.tolist(), f"{self._kind}:{result.device.id}"

    def in_use(self) -> bool:
        return bool(libcuda.devices_in_use())

    def _pool_by_device(self) -> dict[int, tuple[int, int]]:
        """Bytes in use and reserved. The pool answers for the calling thread's current device."""
        pool, figures = self.module.get_default_memory_pool(), {}
        for index in libcuda.devices_in_use():
            self.module.cuda.Device(index).use()
            figures[index] = pool.used_bytes(), pool.total_bytes()
        return figures

    def holds_gpu_data(self) -> bool:
        return any(reserved for _, reserved in self._pool_by_device().values())

    def synchronize(self) -> None:
        for index in libcuda.devices_in_use():
            self.module.cuda.Device(index).use()
            self.module.cuda.runtime.deviceSynchronize()
