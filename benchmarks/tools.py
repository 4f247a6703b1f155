"""Each tool as a user would put it around a cell, sampling every 100 ms. Any energy is left in `joules`."""

import math
import statistics
from contextlib import closing

from support import Kernel

SETUP = {
    "nothing": "",
    "nbgpu": "%load_ext nbgpu",
    "zeus": "from zeus.monitor import ZeusMonitor",
    "codecarbon": "from codecarbon import OfflineEmissionsTracker",
    "pyJoules": "from pyJoules.device import DeviceFactory\nfrom pyJoules.device.nvidia_device import NvidiaGPUDomain\n"
    "from pyJoules.energy_meter import EnergyMeter",
    "nvitop": "from nvitop import Device, ResourceMetricCollector",
    "JUmPER": "%load_ext jumper_extension",
}
AROUND = {
    "nothing": "{body}",
    "nbgpu": "%%gpuprofile -o run --live {live}\n{body}",
    "zeus": "monitor = globals().get('monitor') or ZeusMonitor([0], cpu_indices=[])\n"
    "monitor.begin_window('w', sync_execution=False)\n{body}\n"
    "joules = monitor.end_window('w', sync_execution=False).total_energy",
    "codecarbon": "tracker = OfflineEmissionsTracker(country_iso_code='USA', measure_power_secs=0.1,"
    " save_to_file=False,"
    " log_level='critical', allow_multiple_runs=True)\ntracker.start()\n{body}\n"
    "tracker.stop(); joules = tracker.final_emissions_data.gpu_energy * 3.6e6",
    "pyJoules": "meter = EnergyMeter(DeviceFactory.create_devices([NvidiaGPUDomain(0)]))\nmeter.start()\n{body}\n"
    "meter.stop(); joules = sum(meter.get_trace()[0].energy.values()) / 1000",
    "nvitop": "collector = ResourceMetricCollector(Device.all(), interval=0.1)\ncollector.activate('w')\n{body}\n"
    "collector.collect(); collector.deactivate();",
    "JUmPER": "%perfmonitor_start 0.1\n{body}\n%perfmonitor_stop",
}


def kernel(env, folder):
    started = Kernel(env, folder)
    started.must("import ctypes, os, random, time")
    if "SIMGPU_STATE" in env:
        started.must("import simgpu; gpu = simgpu.attach().gpus[0]; gpu.hold(2**30)")
    return closing(started)


def cell(tool, body, live="off"):
    return AROUND[tool].format(body=body, live=live)


def median_and_interval(values):
    """The 95% interval comes from the ranks, so it assumes nothing about the shape of the noise."""
    ordered = sorted(values)
    rank = max(0, int(len(values) / 2 - 0.98 * math.sqrt(len(values))) - 1)
    return statistics.median(ordered), ordered[rank], ordered[-1 - rank]
