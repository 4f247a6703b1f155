"""The signals that the verdicts on speed are drawn from."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from nbgpu.analysis import lines
from nbgpu.analysis import series as stats
from nbgpu.analysis.summary import GpuSummary, Summary
from nbgpu.model.devices import LOCAL, Gpu
from nbgpu.model.records import Line, Stack
from nbgpu.model.units import GIB, seconds, shorten

_WAITS = re.compile(r"\.(item|cpu|numpy|tolist|synchronize|block_until_ready|asnumpy|cuda|to)\(")
_IN_USE_PCT = 2
_LEAST_MEASURED = 0.8


@dataclass
class Spent:
    """Time of one kind, and the line that had most of it."""

    share: float = 0.0
    line: Line | None = None
    line_s: float = 0.0


class Evidence:
    def __init__(self, summary: Summary) -> None:
        self.summary, self.recording = summary, summary.recording
        self.subject = summary.recording.header.subject
        self.stacks = lines.seconds_by_stack(summary.recording)
        self.host = next((host for host in summary.hosts if host.name == LOCAL), None)
        self.measured = [pair for pair in summary.pairs if self._is_measured(pair[0])]
        # A job that takes one of eight visible GPUs is judged by that one.
        self.used = [pair for pair in self.measured if self._is_ours(*pair)]
        self.util = statistics.fmean(each.util_mean_pct or 0 for _, each in self.used) if self.used else 0.0

    def _is_measured(self, gpu: Gpu) -> bool:
        """Readings that broke off early say nothing of the rest of the run."""
        util = self.recording.of_gpu(gpu, "gpu_util")
        slack_s = max(1.0, self.recording.header.interval_s)
        return util is not None and util.t[-1] >= _LEAST_MEASURED * self.summary.duration_s - slack_s

    def _is_ours(self, gpu: Gpu, figures: GpuSummary) -> bool:
        own = figures.own_memory_peak_bytes or figures.allocator_peak_bytes or 0
        found_elsewhere = any(each.own_memory_peak_bytes and each.host == gpu.host for each in self.summary.gpus)
        if not own and (figures.other_processes or (found_elsewhere and figures.other_processes is None)):
            theirs = stats.mean(self.recording.of_gpu(gpu, "gpu_other_util"))
            return theirs is not None and (figures.util_mean_pct or 0) - theirs >= 10  # work that is not theirs
        # A cluster's GPUs are all there for the job, so an idle one counts.
        return gpu.host != LOCAL or (figures.util_mean_pct or 0) >= _IN_USE_PCT or own >= GIB

    def spent(self, blame: Callable[[Stack], Line | None]) -> Spent:
        by_line: dict[Line, float] = defaultdict(float)
        for stack, took in self.stacks:
            if line := blame(stack):
                by_line[line] += took
        if not by_line:
            return Spent()
        line = max(by_line, key=by_line.__getitem__)
        return Spent(sum(by_line.values()) / (self.summary.duration_s or 1), line, by_line[line])

    def doing(self, activity: str) -> Spent:
        """`data` covers `data-inline` and `data-workers` too."""

        def caller(stack: Stack) -> Line | None:
            fits = (stack.activity or "").startswith(activity) and -len(stack.frames) <= stack.caller < 0
            return stack.frames[stack.caller] if fits else None

        return self.spent(caller)

    def waiting(self) -> Spent:
        def waiter(stack: Stack) -> Line | None:
            # The innermost of them: a training function's caller may mention .to() and be innocent.
            return (
                None
                if stack.activity
                else next((each for each in stack.frames[:-3:-1] if _WAITS.search(each.source)), None)
            )

        return self.spent(waiter)

    def slowest(self) -> Spent:
        return self.spent(lambda stack: stack.frames[-1] if stack.frames else None)

    def took(self, spent: Spent) -> str:
        """As in `line 4 took 8.1 s of 12.0 s`."""
        own = self.recording.source.cell if self.recording.source else None
        place = spent.line.place(own) if spent.line else "it"
        return f"{place} took {seconds(spent.line_s)} of {seconds(self.summary.duration_s)}"

    def quote(self, spent: Spent) -> list[str]:
        took = self.took(spent)
        return [f"{took[0].upper()}{took[1:]}: {shorten(spent.line.source.strip(), 100)}"] if spent.line else []
