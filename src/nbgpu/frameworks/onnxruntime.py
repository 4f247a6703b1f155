"""ONNX Runtime. Its runs are synchronous, so there is never queued work to wait for."""

from __future__ import annotations

import importlib

from nbgpu.frameworks.base import Framework, Matrix

_PROVIDERS = {
    "CUDAExecutionProvider": "cuda:0",
    "ROCMExecutionProvider": "rocm:0",
    "MIGraphXExecutionProvider": "rocm:0",
    "DmlExecutionProvider": "gpu:0",
    "CPUExecutionProvider": "cpu",
}
_OPERATORS = {"matmul": b"MatMul", "elementwise": b"Mul", "convolution": b"Conv"}


def _field(number: int, value: int | bytes) -> bytes:
    """One protobuf field. Every number and length in these models fits in one byte."""
    return bytes([number << 3, value]) if isinstance(value, int) else bytes([number << 3 | 2, len(value)]) + value


def _model(operator: bytes) -> bytes:
    """An ONNX model of `c = operator(a, b)` on floats, written out so that the `onnx` package is not needed."""
    a, b, c = (_field(1, name) + _field(2, _field(1, _field(1, 1))) for name in (b"a", b"b", b"c"))
    node = _field(1, b"a") + _field(1, b"b") + _field(2, b"c") + _field(4, operator)
    graph = _field(1, node) + _field(2, b"probe") + _field(11, a) + _field(11, b) + _field(12, c)
    return _field(1, 7) + _field(7, graph) + _field(8, _field(2, 13))


class OnnxRuntime(Framework):
    name, title, aliases = "onnxruntime", "ONNX Runtime", ("ort", "onnx")
    needs_preload = True

    def accelerators(self) -> list[str]:
        # This describes the build. Only a session shows whether the provider works.
        offered = (_PROVIDERS.get(provider, "cpu") for provider in self.module.get_available_providers())
        return [device for device in dict.fromkeys(offered) if device != "cpu"]

    def compute(self, op: str, left: Matrix, right: Matrix, device: str) -> tuple[Matrix, str]:
        ort, numpy = self.module, importlib.import_module("numpy")
        offered = [provider for provider in ort.get_available_providers() if _PROVIDERS.get(provider) == device]
        if not offered:
            raise RuntimeError(f"this build offers only {', '.join(ort.get_available_providers())}")
        options = ort.SessionOptions()
        if device != "cpu":
            options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
        session = ort.InferenceSession(_model(_OPERATORS[op]), options, providers=offered[:1], enable_fallback=0)
        session.disable_fallback()
        a, b = (numpy.array([[m]] if op == "convolution" else m, "float32") for m in (left, right))
        result = session.run(None, {"a": a, "b": b})[0]
        return result.squeeze().tolist(), _PROVIDERS[session.get_providers()[0]]

    def preload(self) -> None:
        self.module.preload_dlls()
