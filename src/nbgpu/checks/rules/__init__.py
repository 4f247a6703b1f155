"""Pure functions from facts to findings."""

from __future__ import annotations

from nbgpu.checks.rules import outcome
from nbgpu.model.facts import Facts
from nbgpu.model.findings import Finding, by_importance


def judge(facts: Facts) -> list[Finding]:
    return by_importance([*outcome.no_gpu(facts), *outcome.probes(facts), *outcome.unverified(facts)])
