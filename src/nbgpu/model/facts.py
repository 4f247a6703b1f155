"""Everything that a check found out, before any judgement. Field names are the keys of a saved report."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

from nbgpu.model.devices import CudaDriver, Driver, Gpu, System

FORMAT = 1
ProbeState = Literal["waiting", "done", "import-failed", "crashed", "hung"]


@dataclass
class Placement:
    device: str
    """As the kernel's own code would name it."""
    op: str
    status: Literal["passed", "failed", "skipped"]
    ran_on: str | None = None
    detail: str | None = None
    gpu_index: int | None = None

    @property
    def proves_gpu(self) -> bool:
        return self.status == "passed" and self.ran_on not in (None, "cpu")


@dataclass
class Library:
    name: str
    path: str
    version: str | None = None


@dataclass
class FrameworkFacts:
    name: str
    version: str | None = None
    wanted: bool = False
    """The user named or imported it."""
    installed: bool = True
    state: ProbeState = "waiting"
    error: str | None = None
    devices: list[str] = field(default_factory=list)
    placement: list[Placement] = field(default_factory=list)
    libraries: list[Library] = field(default_factory=list)
    build: dict[str, str] = field(default_factory=dict)
    log: str = ""
    """The end of what a probe that failed wrote to stderr."""

    @property
    def failures(self) -> list[Placement]:
        return [each for each in self.placement if each.status == "failed"]

    @property
    def broken(self) -> bool:
        return not self.installed or self.state in ("import-failed", "crashed") or bool(self.failures)

    @property
    def works(self) -> bool:
        return not self.broken and any(each.proves_gpu for each in self.placement)


@dataclass
class Kernel:
    """The process that asked for the check."""

    in_notebook: bool = False
    cuda_uuids: list[str] | None = None
    """The devices as CUDA numbers them there; `None` unless CUDA is initialised."""
    context_uuids: list[str] = field(default_factory=list)
    gpu_frameworks: list[str] = field(default_factory=list)
    """Those that hold memory on a GPU."""


@dataclass
class Facts:
    system: System
    driver: Driver
    gpus: list[Gpu]
    frameworks: list[FrameworkFacts] = field(default_factory=list)
    cuda: CudaDriver | None = None
    kernel: Kernel = field(default_factory=Kernel)
    variables: dict[str, str] = field(default_factory=dict)
    """The environment variables that bear on GPUs."""
    asked_gpus: list[int] | None = None
    checked_at: str | None = None
    nbgpu_version: str | None = None

    @property
    def candidates(self) -> list[Gpu]:
        """The visible GPUs that the check is about."""
        return [gpu for gpu in self.gpus if gpu.visible and (self.asked_gpus is None or gpu.index in self.asked_gpus)]

    @property
    def used_by_kernel(self) -> list[Gpu]:
        contexts = {uuid[4:] for uuid in self.kernel.context_uuids} if self.kernel.gpu_frameworks else set()
        return [
            gpu
            for gpu in self.candidates
            if any(process.owner == "self" for process in gpu.all_processes)
            or any((part.uuid or "")[4:] in contexts for part in gpu.parts)
        ]

    @property
    def verified(self) -> bool:
        probed = any(each.proves_gpu for framework in self.frameworks for each in framework.placement)
        return probed or bool(self.used_by_kernel)

    def framework(self, name: str) -> FrameworkFacts | None:
        return next((each for each in self.frameworks if each.name == name), None)
