"""What profiling costs the machine and the cell, in real kernels."""

import statistics
import time

import psutil

import tools
from support import samplers

PEERS = ["JUmPER", "nvitop", "codecarbon", "zeus", "pyJoules"]
WINDOW_S = 8


def cpu_seconds(pid):
    """Of a process and its descendants, from their CPU-time clocks, which are finer than psutil's 10 ms."""
    family = [pid, *(child.pid for child in psutil.Process(pid).children(recursive=True))]
    return sum(time.clock_gettime((~each << 3) | 2) for each in family)


def while_sleeping(env, folder, tool, live):
    with tools.kernel(env, folder) as k:
        k.must(tools.SETUP[tool])
        request = k.send(tools.cell(tool, f"print('started', flush=True); time.sleep({WINDOW_S + 3.2})", live), True)
        ran = k.collect(request, until=lambda ran: "started" in ran.stream("stdout"))
        time.sleep(2.5)
        before = cpu_seconds(k.pid)
        time.sleep(WINDOW_S)
        share = 100 * (cpu_seconds(k.pid) - before) / WINDOW_S
        assert k.collect(request, ran).ok
        return share


def cpu(isolated):
    """per cent of a core while a cell sleeps, less an idle kernel's; the median of 3 rounds"""
    eight = ["H100"] * 8
    cases = {tool: (tool, "off", None) for tool in ["nothing", "nbgpu", *PEERS]}
    cases["nbgpu, eight GPUs, widget"] = "nbgpu", "widget", eight
    cases["nbgpu, eight GPUs, html"] = "nbgpu", "html", eight
    rounds = [
        {name: isolated(while_sleeping, tool, live, gpus=gpus) for name, (tool, live, gpus) in cases.items()}
        for _ in range(3)
    ]
    for name in list(cases)[1:]:
        yield name, f"{statistics.median(each[name] - each['nothing'] for each in rounds):.2f}%"


def timed(k, code):
    began = time.perf_counter()
    k.must(code, True)
    return time.perf_counter() - began


def plain_cell(k):
    return statistics.median(timed(k, "pass") for _ in range(30))


def first_use(env, folder, tool):
    with tools.kernel(env, folder) as k:
        plain = plain_cell(k)
        return timed(k, tools.SETUP[tool]) - plain, timed(k, tools.cell(tool, "pass", "widget")) - plain


def later_use(env, folder, tool):
    with tools.kernel(env, folder) as k:

        def added(seconds):
            body = f"gpu.run({seconds})" if "SIMGPU_STATE" in env and seconds else f"time.sleep({seconds})"
            return timed(k, tools.cell(tool, body, "widget")) - seconds - plain

        k.must(tools.SETUP[tool])
        plain = plain_cell(k)
        added(0)
        later = [added(seconds) for seconds in [0, 0, 0, 0, *(0.3 + 0.113 * step for step in range(12))]]
        footer = None
        if tool == "nbgpu":
            plain = plain_cell(k)
            k.must("%gpuprofile on")
            footer = plain_cell(k) - plain
        return statistics.median(later), max(later), footer


def wall(isolated):
    """ms to load, added to the first cell of 9 kernels (median, longest), and to 16 later ones (likewise)"""
    for tool in ["nbgpu", *PEERS]:
        loading, first = zip(*(isolated(first_use, tool) for _ in range(9)), strict=True)
        *later, footer = isolated(later_use, tool)
        times = statistics.median(loading), statistics.median(first), max(first), *later
        yield tool, *(f"{1000 * each:.0f}" for each in times)
        if footer is not None:
            yield "nbgpu, added to a short cell by `%gpuprofile on`", f"{1000 * footer:.1f}"


def held_gil(env, folder, tool):
    with tools.kernel(env, folder) as k:
        k.must(tools.SETUP[tool])
        hold = "ctypes.PyDLL(None).usleep(3_000_000)"
        if tool == "nbgpu":
            k.must(tools.cell(tool, hold))
            return k.value("int(run.to_dataframe().query('metric == \"gpu_util\" and 0.01 < time_s < 3').shape[0])")
        count = "seen = []; take = collector.take_snapshots\n"
        count += "collector.take_snapshots = lambda: (seen.append(time.time()), take())[1]\nbegan = time.time()\n"
        k.must(tools.cell(tool, count + hold))
        return k.value("sum(0.01 < t - began < 3 for t in seen)")


def gil(isolated):
    """samples kept, of 30, while the cell holds the GIL for 3 s"""
    for tool in ("nbgpu", "nvitop"):
        yield tool, str(isolated(held_gil, tool))


def sampler_memory(env, folder):
    with tools.kernel(env, folder) as k:
        k.must(tools.SETUP["nbgpu"])
        finish = k.start("%%gpuprofile --interval 0.01\nprint('started', flush=True); time.sleep(62)")
        sizes = []
        for pause in (10, 50):
            time.sleep(pause)
            sizes.append(samplers(k.pid)[0].memory_info().rss / 1e6)
        finish()
        return sizes


def memory(isolated):
    """the sampler's resident MB with eight GPUs, after 1,000 ticks and after 6,000"""
    yield "nbgpu", *(f"{size:.1f}" for size in isolated(sampler_memory, gpus=["H100"] * 8))


def small_timings(env, folder):
    with tools.kernel(env, folder) as k:
        k.must("%load_ext nbgpu\nimport nbgpu")
        began = time.perf_counter()
        request = k.send("%gpucheck cupy")
        ran = k.collect(request, until=lambda ran: ran.outputs)
        card = time.perf_counter() - began
        k.collect(request, ran)
        marks = (
            "began = time.perf_counter()\nfor _ in range(100_000): nbgpu.mark('a')\ntook = time.perf_counter() - began"
        )
        k.must(tools.cell("nbgpu", marks))
        mark = k.value("took") / 1e5
        k.must("import torch; from nbgpu.memory import holders; many = [[i] for i in range(1_000_000)]")
        k.must(
            "began = time.perf_counter(); found = holders.find(get_ipython(), 'cpu'); took = "
            "time.perf_counter() - began"
        )
        return card, mark, k.value("took"), k.value("found.complete")


def small(isolated):
    """other timings"""
    card, mark, walk, complete = isolated(small_timings)
    yield "`%gpucheck` to its device card", f"{1000 * card:.0f} ms"
    yield "`nbgpu.mark`", f"{1e6 * mark:.1f} µs"
    yield "`%gpumem`'s walk over a million lists", f"{walk:.2f} s, {'complete' if complete else 'cut short'}"


SECTIONS = {each.__name__: each for each in (cpu, wall, gil, memory, small)}
