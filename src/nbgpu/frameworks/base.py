"""What nbgpu needs of a framework, and the small computations that prove a device."""

from __future__ import annotations

import sys
from abc import ABC, abstractmethod
from typing import Any, NamedTuple

Matrix = list[list[float]]


class Op(NamedTuple):
    left: Matrix
    right: Matrix
    expected: Matrix


# They use cuBLAS, the wheel's own kernels and cuDNN, which fail separately.
OPS = {
    "matmul": Op([[1, 2, 3], [4, 5, 6]], [[1, 2], [3, 4], [5, 6]], [[22, 28], [49, 64]]),
    "elementwise": Op([[1, 2], [3, 4]], [[5, 6], [7, 8]], [[5, 12], [21, 32]]),
    "convolution": Op([[1, 2, 3], [4, 5, 6], [7, 8, 9]], [[1, 2], [3, 4]], [[37, 47], [67, 77]]),
}


class Framework(ABC):
    """Devices are named `cpu`, `cuda:N`, `rocm:N`, `mps:0` or `gpu:N`."""

    name: str
    """The name of the module, and the one that users give."""
    title: str
    aliases: tuple[str, ...] = ()

    @property
    def module(self) -> Any:
        """The module if this process has imported it, else `None`. Nothing here imports it."""
        return sys.modules.get(self.name)

    @property
    def version(self) -> str | None:
        version = getattr(self.module, "__version__", None)
        return None if version is None else str(version)

    # In a probe's process, after the import.

    @abstractmethod
    def accelerators(self) -> list[str]:
        """The GPUs that the framework lists."""

    @abstractmethod
    def compute(self, op: str, left: Matrix, right: Matrix, device: str) -> tuple[Matrix, str]:
        """The result and the device that holds it. Falling back to the CPU must raise."""

    def build(self) -> dict[str, str]:
        """What the wheel says that it was built for."""
        return {}

    # In the user's kernel, where nothing may be initialised.

    def in_use(self) -> bool:
        """Whether it has set up a device that can have work queued."""
        return False

    def holds_gpu_data(self) -> bool:
        return False

    def synchronize(self) -> None:  # noqa: B027
        """Wait for queued work. Called on a thread of its own, and only if `in_use`."""
