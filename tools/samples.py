"""Makes the example recording and the README's screenshots again, on the simulator. Needs what the browser tests need.

python tools/samples.py
"""

import os
import shutil
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path[:0] = [str(ROOT / "tests"), str(ROOT / "tests/simgpu")]

import lab  # noqa: E402
import simgpu  # noqa: E402

SETUP = """%load_ext nbgpu
import random, time, nbgpu, simgpu
from torch.utils.data import DataLoader
gpu = simgpu.attach().gpus[0]
gpu.noise = 0.03

class Images:
    def __len__(self): return 192
    def __getitem__(self, index):
        end = time.perf_counter() + random.uniform(0.005, 0.02)
        while time.perf_counter() < end: pass
        return index

def train_step(batch):
    gpu.hold(int(min(6.2, 3 + int(batch[0]) / 20 + 9 * epoch) * simgpu.GIB))
    gpu.run(0.19, watts=67)

loader = DataLoader(Images(), batch_size=32)"""
CELL = """%%gpuprofile resnet18 --save example.nbgpu
for epoch in range(3):
    nbgpu.mark(f"epoch {epoch + 1}")
    for batch in loader:
        train_step(batch)"""

with tempfile.TemporaryDirectory() as scratch, lab.browser() as chromium:
    os.environ["NBGPU_HOME"] = scratch
    jupyter = lab.Lab(chromium, Path(scratch), simgpu.create(scratch, ["T4"])[1], size=(1150, 1400))
    try:
        jupyter.new("samples.ipynb", SETUP, "%gpucheck torch", CELL)
        for index in range(3):
            jupyter.run(index)
        jupyter.output(2).locator(".scatterlayer .trace").first.wait_for(state="attached")
        jupyter.command("notebook:enter-command-mode")
        for index, name in ((1, "check"), (2, "profile")):
            jupyter.page.locator(".jp-Cell").nth(index).screenshot(path=ROOT / f"docs/images/{name}.png")
    finally:
        jupyter.close()
    shutil.copyfile(Path(scratch, "example.nbgpu"), ROOT / "notebooks/example.nbgpu")
