"""The job of one worker process of `python -m tests.soak`: to check one seed, and shrink its program if it fails."""

import itertools
import re
import time
from typing import NamedTuple

import tests.conftest

# isort: split
import jax

from tests.soak.check import Result, check_program, get_declared_order
from tests.soak.generator import generate_program
from tests.soak.shrink import shrink_program
from tests.soak.thresholds import check_chain, generate_chain

CACHE_CLEAR_INTERVAL = 250  # JAX's caches retain every program's code, but refilling them takes a second or two
_job_counter = itertools.count(1)


class Report(NamedTuple):
    seed: int
    result: Result
    order: int
    message: str


def initialize_worker():
    tests.conftest.pytest_collection_finish()


def check_seed(seed, *, shrink, **generator_options):
    start_time, has_thresholds = time.process_time(), generator_options.get("profile") == "thresholds"
    program = generate_chain(seed) if has_thresholds else generate_program(seed, **generator_options)
    result = (check_chain if has_thresholds else check_program)(program)
    if result.status == "passed":
        duration = time.process_time() - start_time
        message = f"Seed {seed} passed to within {result.detectable_bias:.1%}, in {duration:.2f} s"
    else:
        message = f"Seed {seed} {result.status}: {result.detail}" + (f"\n{program}" if result.failed else "")
    if result.failed and shrink and not has_thresholds:
        shrunk = shrink_program(program, lambda candidate: _is_same_failure(check_program(candidate), result))
        message += f"\nIt shrinks to\n{shrunk}\n{check_program(shrunk).detail}\n"
    if next(_job_counter) % CACHE_CLEAR_INTERVAL == 0:
        jax.clear_caches()
    return Report(seed, result, 1 if has_thresholds else get_declared_order(program), message)


def _is_same_failure(first, second):
    return first.status == second.status and _get_exception_name(first) == _get_exception_name(second)


def _get_exception_name(result):
    return re.findall(r"^[\w.]+(?:Error|Exception)", result.detail, re.MULTILINE)[-1:]
