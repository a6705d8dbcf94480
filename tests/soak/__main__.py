"""Checks random programs against their enumerations, and shrinks those that fail."""

import argparse
import functools
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed

from tests.soak.worker import check_seed, initialize_worker  # first, because it sets XLA's flags

# isort: split
from tests.soak.profiles import PROFILES
from tests.statistics import DETECTABLE_BIAS

PROGRESS_INTERVAL = 100


def parse_arguments():
    parser = argparse.ArgumentParser(prog="python -m tests.soak", description=__doc__)
    parser.add_argument("--first", type=int, default=0, metavar="SEED", help="the first seed (default: 0)")
    parser.add_argument("--count", type=int, default=2000, help="the number of programs (default: 2000)")
    parser.add_argument("--workers", type=int, default=2, help="the number of worker processes (default: 2)")
    parser.add_argument(
        "--profile", choices=[*PROFILES, "thresholds"], default="default", help="the class of programs to generate"
    )
    parser.add_argument(
        "--plain", action="store_const", const="plain", dest="profile", help="short for --profile plain: ordinary JAX"
    )
    parser.add_argument(
        "--jax-control-flow", action="store_true", help="put some statements under lax.scan, cond, switch or while_loop"
    )
    parser.add_argument("--no-shrink", action="store_true", help="do not shrink a failing program")
    parser.add_argument("--verbose", action="store_true", help="also print a line for each program that passes")
    options = parser.parse_args()
    if options.count < 1 or options.workers < 1 or options.first < 0:
        parser.error("--count and --workers must be at least 1, and --first at least 0")
    return options


def run_jobs(job, seeds, worker_count):
    """Yields `job(seed)` for each seed, in order of completion. A single worker runs in this process."""
    if worker_count == 1:
        initialize_worker()
        yield from map(job, seeds)
        return
    executor = ProcessPoolExecutor(worker_count, multiprocessing.get_context("spawn"), initialize_worker)
    try:
        for future in as_completed([executor.submit(job, seed) for seed in seeds]):
            yield future.result()
    finally:
        executor.shutdown(cancel_futures=True)


def format_summary(reports):
    passed = [report for report in reports if report.result.status == "passed"]
    failed_count = sum(report.result.failed for report in reports)
    second_order_count = sum(report.order == 2 for report in passed)
    sensitive_count = sum(report.result.detectable_bias <= DETECTABLE_BIAS for report in passed)
    return (
        f"{len(passed)} passed, {len(reports) - len(passed) - failed_count} rejected, {failed_count} failed; "
        f"{second_order_count} passed to second order; {sensitive_count} would have failed on a "
        f"{DETECTABLE_BIAS:.0%} bias"
    )


def main():
    options, reports = parse_arguments(), []
    job = functools.partial(
        check_seed, shrink=not options.no_shrink, profile=options.profile, jax_control_flow=options.jax_control_flow
    )
    for report in run_jobs(job, range(options.first, options.first + options.count), options.workers):
        reports.append(report)
        if options.verbose or report.result.status != "passed":
            print(report.message, flush=True)
        if len(reports) % PROGRESS_INTERVAL == 0:
            print(f"Checked {len(reports)} of {options.count} programs", flush=True)
    print(format_summary(reports), flush=True)
    failed_seeds = sorted(report.seed for report in reports if report.result.failed)
    return f"Failed seeds: {failed_seeds}" if failed_seeds else None


if __name__ == "__main__":
    sys.exit(main())
