"""TensorFlow."""

from __future__ import annotations

import sys
from typing import Any

from nbgpu.frameworks.base import Framework, Matrix


class TensorFlow(Framework):
    name, title, aliases = "tensorflow", "TensorFlow", ("tf",)

    @property
    def _kind(self) -> str:
        return "cuda" if self.module.test.is_built_with_cuda() else "gpu"

    def accelerators(self) -> list[str]:
        return [f"{self._kind}:{index}" for index, _ in enumerate(self.module.config.list_physical_devices("GPU"))]

    def compute(self, op: str, left: Matrix, right: Matrix, device: str) -> tuple[Matrix, str]:
        tf = self.module
        tf.config.set_soft_device_placement(False)
        with tf.device("/CPU:0" if device == "cpu" else f"/GPU:{device.partition(':')[2]}"):
            a, b = (tf.constant(m, tf.float32) for m in (left, right))
            if op == "convolution":
                result = tf.nn.conv2d(tf.reshape(a, [1, *a.shape, 1]), tf.reshape(b, [*b.shape, 1, 1]), 1, "VALID")
            else:
                result = tf.matmul(a, b) if op == "matmul" else a * b
        _, kind, index = result.backing_device.rsplit(":", 2)
        return result.numpy().squeeze().tolist(), f"{self._kind}:{index}" if kind == "GPU" else kind.lower()

    def build(self) -> dict[str, str]:
        info = self.module.sysconfig.get_build_info()
        if not info.get("is_cuda_build"):
            return {}
        architectures = " ".join(info.get("cuda_compute_capabilities", []))
        return {"cuda": str(info.get("cuda_version", "")), "architectures": architectures}

    def _context(self) -> Any:
        context = sys.modules["tensorflow.python.eager.context"].context_safe()
        return context if context is not None and context._initialized else None

    def _gpus(self) -> list[str]:
        return [device.name for device in self.module.config.list_logical_devices("GPU")] if self._context() else []

    def in_use(self) -> bool:
        return bool(self._gpus())

    def holds_gpu_data(self) -> bool:
        return any(self.module.config.experimental.get_memory_info(name)["peak"] for name in self._gpus())

    def synchronize(self) -> None:
        tf = self.module
        for name in self._gpus():
            # Copying a result back waits for the device's one compute stream.
            with tf.device(name):
                tf.add(tf.constant(0.0), tf.constant(0.0)).numpy()
