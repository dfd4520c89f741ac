"""What a probe found, and the one rule that judges it against AbstractPhil's splat attention report."""

from dataclasses import dataclass
from typing import NamedTuple

ABSOLUTE_TOLERANCE, RELATIVE_TOLERANCE = 0.05, 0.15
RULE = (
    "A probe is reproduced if its claims about order hold and each number that the report gives is matched: within "
    f"{ABSOLUTE_TOLERANCE}, or {RELATIVE_TOLERANCE:.0%} for a count. If just the claims hold, it is reproduced in "
    "order only. Other rows are context, controls, or given by the report only in words. Unless a row says "
    "otherwise the temperature is 0.1, as in the report's block. The report gives no widths."
)


class Figure(NamedTuple):
    name: str
    ours: float
    report: float | None = None

    @property
    def agrees(self) -> bool:
        if self.report is None:
            return True
        return abs(self.ours - self.report) <= (
            ABSOLUTE_TOLERANCE if self.report <= 1 else RELATIVE_TOLERANCE * self.report
        )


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
