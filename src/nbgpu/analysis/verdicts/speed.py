"""Why the GPU was not busier, or that it was. docs/verdicts.md gives the thresholds and their reasons."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Iterator

from nbgpu.analysis import lines
from nbgpu.analysis import series as stats
from nbgpu.analysis.summary import Summary, settled_from
from nbgpu.analysis.verdicts.evidence import Evidence
from nbgpu.model import metrics
from nbgpu.model.devices import LOCAL
from nbgpu.model.findings import Finding
from nbgpu.model.units import MIB, count, listing, percent, seconds, shorten

_SHORTEST_S = 1.0
_BUSY_PCT = 80


def findings(summary: Summary) -> Iterator[Finding]:
    evidence = Evidence(summary)
    if summary.gpus and summary.duration_s < _SHORTEST_S:
        message = (
            f"This {evidence.subject} took {seconds(summary.duration_s)}, too short for the GPU's sensors to explain."
        )
        why = "Utilization updates about five times a second, and trails the work."
        yield Finding("too-short", "info", message, [why], "Repeat the work in a loop for a few seconds.")
        return
    beside = list(filter(None, (rule(evidence) for rule in (_shared, _throttled, _quota, _imbalance))))
    yield from beside
    # Where others compute on the GPU, its utilization says nothing about this code.
    if summary.gpus and not any(each.code == "gpu-shared" for each in beside):
        verdict = next(filter(None, (rule(evidence) for rule in _CAUSES)))
        if not beside or verdict.severity != "info":
            yield verdict


def _idle(e: Evidence) -> str:
    return f"The GPU{'s' * (len(e.used) > 1)} sat idle for {percent(100 - e.util)} of this {e.subject}"


def _shared(e: Evidence) -> Finding | None:
    for gpu, figures in e.used or e.measured:
        if not figures.other_processes or (figures.util_mean_pct or 0) < 10:
            continue
        theirs = stats.mean(e.recording.of_gpu(gpu, "gpu_other_util"))
        opening = e.recording.counters.get((gpu.host, gpu.key), [])[:1]
        # Utilization alone could still be showing this kernel's previous cell. Power does not lag as much.
        before = [
            each
            for each in opening
            if (each.util_pct or 0) >= 20 and (each.power_w or 0) >= (figures.power_mean_w or 0) / 2
        ]
        if theirs is not None and theirs >= 10:
            seen = f"Other processes kept it {percent(theirs)} busy."
        elif theirs is None and before:
            seen = f"It was already {percent(before[0].util_pct)} busy before this {e.subject} began."
        elif theirs is None and not e.used:
            seen = f"It was {percent(figures.util_mean_pct)} busy, and the driver lists only other processes on it."
        else:
            continue
        message = (
            f"{gpu.label} was shared with "
            f"{count(figures.other_processes, 'other process', 'other processes')}, so its time and "
            f"energy are not this {e.subject}'s alone."
        )
        return Finding("gpu-shared", "warning", message, [seen], "Use an idle GPU. `%gpucheck` shows who is on each.")
    return None


def _throttled(e: Evidence) -> Finding | None:
    for gpu, figures in e.used:
        reasons = e.recording.of_gpu(gpu, "gpu_throttle")
        share = stats.share(reasons, lambda bits: int(bits) & metrics.HARMFUL_CLOCK_EVENTS) or 0
        clock, most = figures.sm_clock_mean_mhz, gpu.sm_clock_max_mhz
        if not reasons or share < 0.25 or (figures.util_mean_pct or 0) < 50 or (clock and most and clock > 0.9 * most):
            continue
        causes = dict.fromkeys(
            name for bits in set(reasons.v) for name in metrics.clock_events(int(bits) & metrics.HARMFUL_CLOCK_EVENTS)
        )
        evidence = [f"Its clock averaged {clock:.0f} of {most} MHz."] if clock and most else []
        evidence += [f"It reached {figures.temperature_peak_c:.0f} °C."] if figures.temperature_peak_c else []
        message = (
            f"{gpu.label} was slowed down for {percent(100 * share)} of this {e.subject}: {listing(sorted(causes))}."
        )
        return Finding(
            "throttled", "warning", message, evidence, "Check its cooling and power supply, or use another GPU."
        )
    return None


def _quota(e: Evidence) -> Finding | None:
    throttled = stats.mean(e.recording.of_host(LOCAL, "cpu_throttled")) or 0
    if throttled < 25 or e.util >= _BUSY_PCT or not e.host or e.summary.duration_s < _SHORTEST_S:
        return None
    cores = e.host.cpu_limit_cores or 1
    message = f"The container's quota of {count(cores, 'core')} held this {e.subject} back."
    evidence = [
        f"It was paused in {percent(throttled)} of the scheduler's periods.",
        *([f"{_idle(e)}."] if e.used else []),
    ]
    fix = f"Ask for more cores, or keep workers and `OMP_NUM_THREADS` within {max(1, int(cores))}."
    return Finding("cpu-quota", "warning", message, evidence, fix)


def _imbalance(e: Evidence) -> Finding | None:
    if len(e.used) < 2:
        return None
    ranked = sorted(e.used, key=lambda pair: pair[1].util_mean_pct or 0)
    low, high = (ranked[at][1].util_mean_pct or 0 for at in (0, -1))
    if high < 60 or high - low < 35:
        return None
    if across := _uneven_nodes(e):
        return across
    idle = [gpu.label for gpu, each in ranked if high - (each.util_mean_pct or 0) >= 35]
    message = (
        f"The work was spread unevenly: {ranked[0][0].label} was {percent(low)} busy, and "
        f"{ranked[-1][0].label} {percent(high)}."
    )
    evidence = [f"Well below the busiest: {listing(idle)}."] if len(idle) > 1 else []
    fix = "Give each GPU an equal share, with DistributedDataParallel or an even split of the layers."
    return Finding("gpu-imbalance", "warning", message, evidence, fix)


def _uneven_nodes(e: Evidence) -> Finding | None:
    """A few idle nodes among busy ones lack work. A few busy ones among idle ones keep the rest waiting."""
    by_node: dict[str, list[float]] = {}
    for gpu, figures in e.used:
        by_node.setdefault(gpu.host, []).append(figures.util_mean_pct or 0)
    means = dict(sorted(((name, statistics.fmean(each)) for name, each in by_node.items()), key=lambda pair: pair[1]))
    low, high = min(means.values()), max(means.values())
    if high - low < 35:
        return None
    idle, busy = ([name for name, mean in means.items() if (mean < (low + high) / 2) is side] for side in (True, False))
    idle_pct, busy_pct = (percent(statistics.fmean(means[name] for name in names)) for names in (idle, busy))
    if len(busy) < len(idle):
        message = (
            f"The cluster waited for {listing(busy, 4)}: {busy_pct} busy, against {idle_pct} on "
            f"{count(len(idle), 'other node')}."
        )
        fix = "Split that node's share of the work, and check it for throttling with `%gpucheck --cluster`."
    else:
        message = (
            f"{listing(idle, 4)} sat mostly idle: {idle_pct} busy, against {busy_pct} on "
            f"{count(len(busy), 'other node')}."
        )
        fix = "Make more and smaller tasks, and check that the idle node's workers can take them."
    return Finding("gpu-imbalance", "warning", message, [], fix)


def _unmeasured(e: Evidence) -> Finding | None:
    if e.measured:
        return None
    why = next((each.reason for each in e.recording.unavailable if each.metric in ("gpu_util", "gpu")), "no reading")
    message = f"There is no verdict, because the GPU's utilization is unknown: {why}."
    return Finding("inconclusive", "info", message, e.quote(e.slowest()))


def _bound(e: Evidence) -> Finding | None:
    if e.util < _BUSY_PCT:
        return None
    which = f"The {len(e.used)} GPUs were" if len(e.used) > 1 else "The GPU was"
    evidence, fix = [], None
    if (spare := len(e.measured) - len(e.used)) > 0:
        evidence.append(f"It did not use {count(spare, 'other visible GPU')}.")
    activity = [each for _, each in e.used if each.sm_activity_mean_pct is not None]
    if activity:
        sm = statistics.fmean(each.sm_activity_mean_pct or 0 for each in activity)
        tensor = [each.tensor_activity_mean_pct for each in activity if each.tensor_activity_mean_pct is not None]
        evidence.append(
            f"Its SMs were {percent(sm)} active"
            + (f" and its tensor cores {percent(statistics.fmean(tensor))}." if tensor else ".")
        )
        if sm < 25:
            message = f"{which} busy for {percent(e.util)} of this {e.subject}, but with kernels too small to fill it."
            return Finding(
                "launch-bound",
                "warning",
                message,
                evidence,
                "Use a larger batch, or fuse operations with `torch.compile` or `jax.jit`.",
            )
        fix = "Mixed precision would put the idle tensor cores to work." if tensor and max(tensor) < 2 else None
    return Finding(
        "gpu-bound", "info", f"{which} busy for {percent(e.util)} of this {e.subject}, and set its pace.", evidence, fix
    )


def _compiling(e: Evidence) -> Finding | None:
    spent = e.doing("compile")
    if spent.share < max(0.25, (100 - e.util) / 200):
        return None
    stretches = [
        end for _, end, stack in lines.merged(e.recording, lambda stack: stack.activity) if stack.activity == "compile"
    ]
    again = len(stretches) >= 3 and stretches[-1] > 0.8 * e.summary.duration_s
    message = f"{_idle(e)}, while its code was being traced or compiled."
    fix = "Run it again: a first run pays for this once. If it compiles every time, pad inputs to fixed shapes"
    fix += ", and build the compiled function outside the loop."
    return Finding(
        "compiling", "warning", message, [*e.quote(spent), *(["It was still compiling at the end."] * again)], fix
    )


def _unused(e: Evidence) -> Finding | None:
    """Judged by the device, since not finding our PID in the driver's list proves nothing."""
    for gpu, figures in e.used or [pair for pair in e.measured if not pair[1].other_processes]:
        if (stats.peak(e.recording.of_gpu(gpu, "gpu_util"), settled_from(e.recording)) or 0) >= 3:
            return None
        series = [
            e.recording.of_gpu(gpu, "gpu_memory"),
            *e.recording.of_family(gpu.host, gpu.key, "allocator_used").values(),
        ]
        if any(max(each.v) - min(each.v) > 32 * MIB for each in series if each):
            return None
        if figures.own_memory_peak_bytes and e.doing("data").share >= 0.5:
            return None  # so starved that its steps round to nothing
    cpu = (
        [f"It used {count(round(e.host.cpu_mean_cores, 1), 'CPU core')}."]
        if e.host and e.host.cpu_mean_cores is not None
        else []
    )
    fix = "If it should have, move the model and each batch with `.to('cuda')`, and run `%gpucheck`."
    return Finding("gpu-unused", "warning", f"This {e.subject} did not use the GPU.", cpu + e.quote(e.slowest()), fix)


def _starved(e: Evidence) -> Finding | None:
    spent = e.doing("data")
    if spent.share < max(0.2, (100 - e.util) / 200) or not spent.line:
        return None
    cores = e.host.cpu_limit_cores if e.host and e.host.cpu_limit_cores else 1
    used = e.host.cpu_mean_cores if e.host else None
    if e.doing("data-inline").share > spent.share / 2:
        detail = ", and the DataLoader has no workers"
        fix = (
            f"`num_workers={max(1, min(8, int(cores)))}` (there {'is' if cores == 1 else 'are'} "
            f"{count(cores, 'core')} here) and `pin_memory=True`."
        )
    elif e.doing("data-workers").share > spent.share / 2 and used is not None:
        if used >= 0.8 * cores:
            detail, fix = (
                ", and its workers use every core",
                "Make each item cheaper: preprocess once, or augment on the GPU.",
            )
        elif used >= 0.7:
            detail, fix = (
                ", and its workers cannot keep up",
                f"Raise `num_workers` towards {int(cores)}, with `persistent_workers=True`.",
            )
        else:
            detail, fix = (
                ", and its workers mostly wait too",
                "Copy the data to a local disk, or raise `num_workers` to overlap the waits.",
            )
    else:
        detail, fix = "", "Prefetch and cache the data, and keep its workers alive between epochs."
    message = f"{_idle(e)}, waiting for data: {e.took(spent)}{detail}."
    return Finding(
        "input-starved", "warning", message, [f"That line is: {shorten(spent.line.source.strip(), 100)}"], fix
    )


def _syncing(e: Evidence) -> Finding | None:
    # A line that waits for real work has the GPU busy meanwhile, so only its time beyond that counts against it.
    spent = e.waiting()
    if 100 * spent.share < max(30, e.util + 15) or e.util < 2:
        return None
    fix = "Keep sums on the GPU and read them every few steps, and copy with pinned memory and `non_blocking=True`."
    return Finding(
        "sync-bound", "warning", f"{_idle(e)}, stopping at every step to copy or read a value.", e.quote(spent), fix
    )


def _launching(e: Evidence) -> Finding | None:
    cores = e.host.cpu_mean_cores if e.host else None
    if not (e.stacks and e.recording.software.frameworks and cores and 0.7 <= cores <= 2.2 and 2 <= e.util < 60):
        return None
    steady = (
        stats.share(
            e.recording.of_gpu(gpu, "gpu_util"), lambda value: abs(value - e.util) <= 12, settled_from(e.recording)
        )
        for gpu, _ in e.used
    )
    if any((share or 0) < 0.85 for share in steady):
        return None
    message = f"{_idle(e)}, because Python hands it work more slowly than it finishes."
    evidence = [
        f"Utilization was a steady {percent(e.util)}, with {count(round(cores, 1), 'CPU core')} at work.",
        *e.quote(e.slowest()),
    ]
    fix = "Use a larger batch, vectorise loops, or fuse operations with `torch.compile`, `tf.function` or `jax.jit`."
    return Finding("launch-bound", "warning", message, evidence, fix)


def _inconclusive(e: Evidence) -> Finding:
    message = (
        f"The GPU{'s were' if len(e.used) > 1 else ' was'} busy for {percent(e.util)} of this {e.subject}, "
        f"and the evidence does not show one cause for the rest."
    )
    return Finding("inconclusive", "info", message, e.quote(e.slowest()))


_CAUSES: tuple[Callable[[Evidence], Finding | None], ...] = (
    _unmeasured,
    _bound,
    _compiling,
    _unused,
    _starved,
    _syncing,
    _launching,
    _inconclusive,
)
