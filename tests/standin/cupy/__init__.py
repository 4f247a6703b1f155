"""A NumPy stand-in for the part of CuPy that nbgpu uses, over the stand-in libcuda. No CPU build of CuPy exists.

STANDIN_LOG names a file that gets a line for each context made. STANDIN_FAULT is crash, hang, wrong or import.
"""

import ctypes
import os
import signal
import threading
import time
from types import SimpleNamespace

import numpy

__version__ = "14.0.0"
FAULT = os.environ.get("STANDIN_FAULT")
if FAULT == "import":
    raise ImportError(os.environ.get("STANDIN_MESSAGE", "the stand-in was told to fail"))

driver = ctypes.CDLL("libcuda.so.1")
runtime_libraries = [ctypes.CDLL(path) for path in filter(None, os.environ.get("STANDIN_LOAD", "").split(":"))]
current = threading.local()
queue = []
"""Functions that stand for queued GPU work. Synchronising runs them."""
pool = {"used": 0, "total": 0}


def _check(code):
    if code:
        raise RuntimeError(f"CUDA error {code}")


def _count():
    number = ctypes.c_int()
    _check(driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(number)))
    return number.value


def _synchronize():
    while queue:
        queue.pop(0)()


class Device:
    def __init__(self, id=0):
        self.id = id

    def use(self):
        current.id = self.id

    def __enter__(self):
        self.use()
        return self

    def __exit__(self, *error):
        pass


class ndarray(numpy.ndarray):
    device = property(lambda self: Device(getattr(current, "id", 0)))

    def __matmul__(self, other):
        # NumPy needs minutes for the benchmark's matrices in half precision.
        return super().__matmul__(other) if len(self) < 100 else self

    def set(self, source):
        self[...] = source

    @property
    def data(self):
        owner = self
        while isinstance(owner.base, numpy.ndarray):
            owner = owner.base
        return SimpleNamespace(mem=SimpleNamespace(ptr=owner.ctypes.data, size=owner.nbytes), device_id=0)


def array(values, dtype=None):
    _check(driver.cuInit(0) or driver.cuDevicePrimaryCtxRetain(ctypes.byref(ctypes.c_void_p()), 0))
    if log := os.environ.get("STANDIN_LOG"):
        with open(log, "a") as file:
            names = "CUDA_VISIBLE_DEVICES", "XLA_PYTHON_CLIENT_PREALLOCATE", "TF_FORCE_GPU_ALLOW_GROWTH"
            print(os.getpid(), *map(os.environ.get, names), file=file)
    if FAULT == "crash":
        os.kill(os.getpid(), signal.SIGSEGV)
    if FAULT == "hang":
        time.sleep(600)
    result = (numpy.array(values, dtype) + (FAULT == "wrong")).astype(dtype).view(ndarray)
    pool["used"] += result.nbytes
    pool["total"] = max(pool.values())
    return result


def get_default_memory_pool():
    return SimpleNamespace(
        used_bytes=lambda: pool["used"],
        total_bytes=lambda: pool["total"],
        free_all_blocks=lambda: pool.update(total=pool["used"]),
    )


cuda = SimpleNamespace(
    Device=Device, runtime=SimpleNamespace(is_hip=False, getDeviceCount=_count, deviceSynchronize=_synchronize)
)
