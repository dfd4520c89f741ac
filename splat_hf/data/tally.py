"""Count the rows that lose something, so that no loss is silent."""

import logging

losses = logging.getLogger(__name__)  # every warning that a part of the data is not used


class Tally:
    """Counts one kind of loss. `message` has a `{count}` in it, as in "Skipped {count} row(s) with no text"."""

    def __init__(self, message: str) -> None:
        self.message = message
        self.count = 0
        self.first = ""

    def add(self, where: str) -> None:
        """Count a row. The first is reported at once, since a run may end before its stream does."""
        self.count += 1
        if self.count == 1:
            self.first = where
            losses.warning("%s, so far: %s.", self.message.format(count=1), where)

    def report(self) -> None:
        """Give the total, when all rows have been read."""
        if self.count:
            losses.warning("%s; the first is %s.", self.message.format(count=self.count), self.first)
