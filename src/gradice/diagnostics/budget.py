"""The number of samples and the time that a measurement may use."""

import dataclasses
import math
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class SamplingBudget:
    """Limits on one measurement.

    Attributes:
        count: The number of samples that the user asked for, or `None` to choose it from the other limits.
        work: The bytes of intermediate values that all the samples may compute together.
        min_count: The fewest samples to choose.
        max_count: The most samples to choose.
        deadline: The time, by `time.monotonic`, at which drawing stops early.
    """

    count: int | None
    work: float
    min_count: int
    max_count: int
    deadline: float = math.inf

    def draws(self, footprint: int) -> int:
        """The number of samples, if each computes `footprint` bytes."""
        return self.count or int(min(max(self.work / footprint, self.min_count), self.max_count))

    @property
    def remaining_seconds(self) -> float:
        return self.deadline - time.monotonic()

    def limit_seconds(self, seconds: float) -> "SamplingBudget":
        """This budget, with a deadline that is `seconds` from now."""
        return dataclasses.replace(self, deadline=time.monotonic() + seconds)

    def split_evenly(self, parts: int) -> "SamplingBudget":
        """The budget of the next of `parts` measurements, which are to cost about as much as one would."""
        min_count = max(self.min_count // parts, min(self.min_count, 100))
        return dataclasses.replace(self, work=self.work / parts, min_count=min_count).limit_seconds(
            self.remaining_seconds / parts
        )
