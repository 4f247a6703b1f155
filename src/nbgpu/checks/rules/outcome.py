"""What the probes showed, with no guess at a cause."""

from __future__ import annotations

from collections.abc import Iterator

from nbgpu.frameworks import title
from nbgpu.model.facts import Facts
from nbgpu.model.findings import Finding


def no_gpu(facts: Facts) -> Iterator[Finding]:
    if not facts.gpus and not facts.verified:
        yield Finding("no-gpu", "error", f"No GPU was found: {facts.driver.error or 'the driver lists none'}.")


def probes(facts: Facts) -> Iterator[Finding]:
    for each in facts.frameworks:
        if not each.installed:
            yield Finding("framework-missing", "error", f"{title(each.name)} is not installed.")
        elif each.state == "hung":
            yield Finding("probe-hung", "warning", f"{title(each.name)} was not verified: {each.error}.")
        elif each.failures:
            yield Finding("probe-failed", "error", f"{title(each.name)} failed: {each.failures[0].detail}")


def unverified(facts: Facts) -> Iterator[Finding]:
    if facts.gpus and not facts.verified and not any(each.broken or each.state == "hung" for each in facts.frameworks):
        yield Finding("not-verified", "warning", "No work on a GPU was verified.")
