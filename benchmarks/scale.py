"""Long recordings, generated. These figures rest on neither a GPU nor the simulator."""

import json
import statistics
import time
import tracemalloc
from itertools import islice

import cost
import generated
import nbgpu
import tools
from nbgpu.analysis.latest import latest
from nbgpu.model.decode import decode
from nbgpu.model.recording import Recording
from nbgpu.model.records import Header
from nbgpu.views import frontend, html
from nbgpu.views.chart import Charter
from nbgpu.views.figure import figure
from support import TESTS


def timed(action):
    began = time.perf_counter()
    result = action()
    return time.perf_counter() - began, result


def draw(profile):
    top, chart, bottom = profile._card()
    return len(json.dumps([html.render(top), frontend.chart_bundle(chart), html.render(bottom)], indent=1))


def a_day(env, folder):
    path = folder / "day.nbgpu"
    path.write_bytes(b"".join(generated.lines(86_400)))
    loading, profile = timed(lambda: nbgpu.load(path))
    drawing, size = timed(lambda: draw(profile))
    gpu = profile.to_dict()["gpus"][0]
    intact = gpu["memory_peak_bytes"] == generated.PEAK and abs(gpu["energy_integrated_j"] / gpu["energy_j"] - 1) < 1e-3
    return path.stat().st_size, loading, drawing, size, intact


def updates(start_s):
    """The time of each update, from that point of a run on, with a second's worth of new rows or a folded one."""
    lines = generated.lines(36_000)
    recording = Recording(decode(Header, json.loads(next(lines))))
    charter, due = Charter(recording), start_s
    for line in lines:
        recording.add(json.loads(line))
        if recording.latest_s >= due:
            due = recording.latest_s + 1
            yield timed(lambda: (latest(recording), json.dumps(figure(charter.chart()))))[0]


def live_updates(env, folder):
    in_turn = list(islice(zip(updates(20), updates(32_400), strict=False), 1, 40))
    return [statistics.median(each) for each in zip(*in_turn, strict=True)]


def loading(env, folder, seconds):
    path = folder / "run.nbgpu"
    path.write_bytes(b"".join(generated.lines(seconds, fold_rows=False)))
    nbgpu.load(path)
    took, _ = timed(lambda: nbgpu.load(path))
    tracemalloc.start()
    nbgpu.load(path)
    return path.stat().st_size, took, tracemalloc.get_traced_memory()[1]


def long(isolated):
    """generated recordings of eight GPUs"""
    size, load, card, output, intact = isolated(a_day)
    yield (
        "24 hours",
        f"{size / 1e6:.0f} MB on disk",
        f"card in {card:.2f} s, {output / 1e3:.0f} kB",
        f"loads in {load:.1f} s",
        f"peak and energy {'intact' if intact else 'LOST'}",
    )
    first, tenth = isolated(live_updates)
    yield "A live update", f"{1000 * first:.1f} ms in the first minute", f"{1000 * tenth:.1f} ms in the tenth hour"
    for seconds in (600, 6000):
        size, took, memory = isolated(loading, seconds)
        yield (
            f"Loading {seconds} s at full rate",
            f"{size / 1e6:.1f} MB",
            f"{took:.2f} s",
            f"{memory / 1e6:.0f} MB of memory",
        )


def many_nodes(env, folder, size):
    with tools.kernel({**env, "PYTHONPATH": f"{env.get('PYTHONPATH', '')}:{TESTS}"}, folder) as k:
        k.must(
            f"%load_ext nbgpu\nimport generated; from nbgpu import profiles; profiles.connect = "
            f"generated.Cluster; size = {size}"
        )
        request = k.send("%%gpuprofile --cluster size\nprint('started', flush=True); time.sleep(24)", True)
        ran = k.collect(request, until=lambda ran: "started" in ran.stream("stdout"))
        time.sleep(4)
        before = cost.cpu_seconds(k.pid)
        time.sleep(16)
        share = 100 * (cost.cpu_seconds(k.pid) - before) / 16
        return share, len(json.dumps(k.collect(request, ran).outputs, indent=1).replace("\n", "\n    "))


def cluster(isolated):
    """the notebook's side, live view on, fed generated nodes of eight GPUs; the generating is counted too"""
    for size in (16, 32, 64):
        share, output = isolated(many_nodes, size)
        yield f"{size} nodes", f"{share:.1f}% of a core", f"{output / 1e3:.0f} kB saved"


SECTIONS = {"long": long, "cluster": cluster}
