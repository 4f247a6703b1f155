"""What nbgpu concluded, and what it could not measure."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, get_args

Severity = Literal["error", "warning", "info"]


@dataclass
class Finding:
    code: str
    severity: Severity
    message: str
    evidence: list[str] = field(default_factory=list)
    fix: str | None = None
    """What to do. Commands and code stand in `backticks`."""


@dataclass(frozen=True)
class Unavailable:
    metric: str
    scope: str
    reason: str


def by_importance(findings: Iterable[Finding]) -> list[Finding]:
    """Errors, then warnings, then the rest; otherwise in the order given."""
    return sorted(findings, key=lambda finding: get_args(Severity).index(finding.severity))
