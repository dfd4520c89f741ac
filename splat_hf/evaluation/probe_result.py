"""What a probe found, and the one rule that judges it against AbstractPhil's splat attention report."""

from dataclasses import dataclass
from typing import NamedTuple

ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 0.05, 0.15
RULE = (
    "A probe is reproduced if all its claims hold and each figure is within "
    f"{ABSOLUTE_TOLERANCE} or {RELATIVE_TOLERANCE:.0%} of the report's, and reproduced in order only if just the "
    "claims hold. A row with no figure from the report is context or a control."
)


class Figure(NamedTuple):
    name: str
    ours: float
    report: float | None = None

    @property
    def agrees(self) -> bool:
        if self.report is None:
            return True
        return abs(self.ours - self.report) <= max(ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE * abs(self.report))


@dataclass
class Finding:
    """`claims` are the report's statements about order, each with whether our figures bear it out."""

    title: str
    setup: str
    figures: list[Figure]
    claims: dict[str, bool]

    @property
    def verdict(self) -> str:
        if not all(self.claims.values()):
            return "not reproduced"
        return "reproduced" if all(figure.agrees for figure in self.figures) else "reproduced in order only"
