"""Collects the facts of a check, quickest first."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from datetime import datetime, timezone

import nbgpu
from nbgpu import children, frameworks
from nbgpu.checks import kernel, placement, targets
from nbgpu.checks.targets import Target
from nbgpu.model import visibility
from nbgpu.model.decode import decode
from nbgpu.model.facts import Facts, FrameworkFacts
from nbgpu.sensors import cuda

Progress = Callable[[Facts, str], None]
"""Told the facts so far, and what is being done next."""

_INIT_DEADLINE_S = 4.0
_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")


def collect(names: Sequence[str], gpus: list[str] | None, progress: Progress) -> Facts:
    """Raises NbgpuError for an unknown framework or GPU."""
    chosen = _frameworks(names)
    placement.deadline_s()
    facts = survey()
    facts.frameworks, facts.kernel = chosen, kernel.look()
    facts.variables = {name: os.environ[name] for name in _VARIABLES if name in os.environ}
    _mark_visible(facts)
    progress(facts, "Asking the CUDA driver")
    if not facts.driver.hung:
        facts.cuda = cuda.ask_driver(os.environ)
        _mark_visible(facts)
    if gpus and not facts.driver.error:
        facts.asked_gpus = [gpu.index for gpu in visibility.select(facts.gpus, gpus)]
    chosen_targets = targets.choose(facts)
    for framework in chosen:
        if framework.installed:
            _probe(facts, framework, chosen_targets, progress)
    return facts


def survey() -> Facts:
    """The machine and its GPUs, as they are now."""
    question = {"kernel_pid": os.getpid(), "init_deadline_s": _INIT_DEADLINE_S}
    outcome = children.ask("nbgpu.checks.survey", question, _INIT_DEADLINE_S + 8)
    why = " ".join([f"the survey of the GPUs {outcome.ending}", *outcome.stderr.splitlines()[-1:]])
    said = {"system": {}, "driver": {"error": why, "hung": outcome.exit_code is None}, "gpus": []}
    for answer in outcome.answers:
        said.update(answer)
    facts = decode(Facts, said)
    facts.checked_at, facts.nbgpu_version = datetime.now(timezone.utc).isoformat(timespec="seconds"), nbgpu.__version__
    return facts


def danger_now(target: Target) -> str | None:
    """Probes take a while, and a job may have started since the first look."""
    facts = survey()
    for gpu in facts.gpus:
        for part in gpu.parts:
            if part.uuid == target.part.uuid:
                return targets.danger(facts, gpu, part)
    return facts.driver.error or "the driver no longer lists it"


def _frameworks(names: Sequence[str]) -> list[FrameworkFacts]:
    wanted = frameworks.named(names) or frameworks.imported()
    found = []
    for each in wanted or frameworks.FRAMEWORKS.values():
        installed = each.version is not None or placement.location(each.name) is not None
        if wanted or installed:
            found.append(
                FrameworkFacts(each.name, each.version, bool(wanted), installed, "waiting" if installed else "done")
            )
    return found


def _mark_visible(facts: Facts) -> None:
    visibility.mark_visible(facts.gpus, facts.kernel.cuda_uuids or (facts.cuda and facts.cuda.uuids) or [])
    if not any(gpu.visible for gpu in facts.gpus):
        visibility.assume_visible(facts.gpus, facts.variables.get("CUDA_VISIBLE_DEVICES"))


def _probe(facts: Facts, framework: FrameworkFacts, chosen: list[Target], progress: Progress) -> None:
    title = frameworks.title(framework.name)

    def before(target: Target) -> str | None:
        progress(facts, f"Probing {title} on {target.device}")
        return danger_now(target)

    # Where CUDA has devices that NVML could not vouch for, a framework is kept off them.
    unvouched = facts.driver.hung or bool(facts.cuda and (facts.cuda.uuids or facts.cuda.hung))
    if unvouched and not facts.gpus:
        framework.placement += placement.skipped("cuda:0", f"its state is unknown: {facts.driver.error}")
    progress(facts, f"Probing {title}")
    placement.probe(framework, chosen, unvouched or bool(chosen), before)
