"""PyTorch."""

from __future__ import annotations

from nbgpu.frameworks.base import Framework, Matrix


class Torch(Framework):
    name, title, aliases = "torch", "PyTorch", ("pytorch",)

    @property
    def _kind(self) -> str:
        """A ROCm build calls its devices `cuda` too."""
        return "rocm" if self.module.version.hip else "cuda"

    def accelerators(self) -> list[str]:
        torch = self.module
        if torch.cuda.is_available():
            return [f"{self._kind}:{index}" for index in range(torch.cuda.device_count())]
        return ["mps:0"] if torch.backends.mps.is_available() else []

    def compute(self, op: str, left: Matrix, right: Matrix, device: str) -> tuple[Matrix, str]:
        torch = self.module
        a, b = (torch.tensor(m, dtype=torch.float32, device=device.replace("rocm", "cuda")) for m in (left, right))
        if op == "convolution":
            result = torch.nn.functional.conv2d(a[None, None], b[None, None])[0, 0]
        else:
            result = a @ b if op == "matmul" else a * b
        return result.tolist(), str(result.device).replace("cuda", self._kind)

    def build(self) -> dict[str, str]:
        torch = self.module
        if not torch.version.cuda:
            return {}
        # get_arch_list() is empty whenever CUDA is unavailable, which is when it is needed.
        return {"cuda": torch.version.cuda, "architectures": torch._C._cuda_getArchFlags() or ""}

    def _devices(self) -> list[int]:
        torch = self.module
        if not torch.cuda.is_initialized():
            return []
        return [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]

    def in_use(self) -> bool:
        return bool(self._devices())

    def holds_gpu_data(self) -> bool:
        return any(self.module.cuda.memory_reserved(index) for index in self._devices())

    def synchronize(self) -> None:
        for index in self._devices():
            # The current device is per thread. Left at 0, it could get a context when torch switches back to it.
            self.module.cuda.set_device(index)
            self.module.cuda.synchronize()
