"""Paired timing. Machines are noisy, so contenders take turns and each figure is a median of ratios."""

import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import jax

Step = Callable[[], object]


@dataclass(frozen=True)
class Timing:
    seconds: float
    ratio: float


def measure_seconds_per_call(step: Step, calls: int) -> float:
    """Times `calls` calls of `step`, which keeps its own state and returns arrays to wait for."""
    if hasattr(step, "seconds_per_call"):  # a contender in another process times itself
        return step.seconds_per_call(calls)
    start = time.perf_counter()
    for _ in range(calls):
        result = step()
    jax.block_until_ready(result)
    return (time.perf_counter() - start) / calls


def measure_first_call(step: Step) -> float:
    """The CPU time of one call, with any tracing and compiling."""
    start = time.process_time()
    jax.block_until_ready(step())
    return time.process_time() - start


def time_paired(steps: Mapping[str, Step], *, rounds: int = 21, seconds: float = 0.1) -> dict[str, Timing]:
    """Times each step against the first, in `rounds` turns of about `seconds` each."""
    calls = {}
    for name, step in steps.items():
        measure_seconds_per_call(step, 1)  # compiles
        calls[name] = 1
        for _ in range(3):  # a short trial overstates the time of a call, so refine it
            calls[name] = max(1, round(seconds / measure_seconds_per_call(step, calls[name])))
    times: dict[str, list[float]] = {name: [] for name in steps}
    for turn in range(rounds):
        for name in list(steps)[:: 1 if turn % 2 else -1]:
            times[name].append(measure_seconds_per_call(steps[name], calls[name]))
    baseline = next(iter(times.values()))
    return {
        name: Timing(statistics.median(own), statistics.median(a / b for a, b in zip(own, baseline, strict=True)))
        for name, own in times.items()
    }
