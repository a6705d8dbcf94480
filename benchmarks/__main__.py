"""Runs the benchmarks and prints their tables: python -m benchmarks [SECTION ...]"""

import argparse
import contextlib
import importlib
import os
import platform
import statistics
import subprocess
import sys

import jax

from benchmarks import (
    branches,
    default_estimator,
    es,
    gpt,
    hmm,
    particles,
    pes,
    ppo,
    simulators,
    thresholds,
    tiny,
    tracing,
    trainer,
    tune,
    vae,
)
from benchmarks.peers.install import get_python_path
from benchmarks.remote import ROOT, Remote, Unavailable
from benchmarks.tables import format_duration, print_row, print_table
from benchmarks.timing import time_paired

PEERS = {"numpyro": "NumPyro", "pyro": "Pyro", "storchastic": "Storchastic"}


def rollout_row(steps, k):
    return "rollout", [f"inside {steps} {k}", f"after {steps} {k}"], f"gradice {steps} {k}"


# Each row's module, its forms in plain JAX, and its form in gradice.
WORKLOADS = {
    "vae": ("vae", ["plain"], "gradice"),
    "tiny": ("tiny", ["plain"], "gradice"),
    "rollout, T = 32, k = 1": rollout_row(32, 1),
    "rollout, T = 32": rollout_row(32, 4),
    "rollout, T = 1,000": rollout_row(1000, 4),
    "rollout, T = 10,000": rollout_row(10_000, 4),
}
WITH_PEERS = ("vae", "tiny", "rollout, T = 32, k = 1")


def workloads(options):
    """Every contender runs in a process of its own, which makes its first call cold and its peak memory its own."""
    for name in ("vae", "tiny", "rollout"):
        importlib.import_module(f"benchmarks.{name}").check()
    print_table(
        "Workloads", "Workload", "Contender", "Step", "× plain", "First call", "× plain", "Peak memory", "× plain"
    )
    for label, (module, plain, ours) in WORKLOADS.items():
        with contextlib.ExitStack() as stack:

            def start(python, module, workload, stack=stack):
                return stack.enter_context(Remote(python, f"benchmarks.{module}", workload))

            forms = {form: start(sys.executable, module, form) for form in plain}
            best = plain[0]
            if len(forms) > 1:
                best = min(time_paired(forms, rounds=5).items(), key=lambda item: item[1].ratio)[0]
            contenders = {"plain JAX": forms[best], "gradice": start(sys.executable, module, ours)}
            skipped = {}
            for peer, name in PEERS.items() if label in WITH_PEERS and options.peers else ():
                try:
                    contenders[name] = start(get_python_path(peer), f"peers.{peer}", module)
                except Unavailable as reason:
                    skipped[name] = reason
            firsts = {name: [contender.first_call] for name, contender in contenders.items()}
            for name, form in [("plain JAX", best), ("gradice", ours)] * (options.cold_starts - 1):
                with Remote(sys.executable, f"benchmarks.{module}", form) as again:
                    firsts[name].append(again.first_call)
            timings = time_paired(contenders, rounds=options.rounds)
            for name, contender in contenders.items():
                first, memory = statistics.median(firsts[name]), contender.peak_memory()
                print_row(
                    *(label, name, format_duration(timings[name].seconds), f"{timings[name].ratio:,.2f}"),
                    *(f"{first:.2f} s", f"{first / statistics.median(firsts['plain JAX']):.2f}"),
                    *(f"{memory / 1e6:,.0f} MB", f"{memory / forms[best].peak_memory():.2f}"),
                )
            for name, reason in skipped.items():
                print_row(label, name, f"skipped: {reason}", *[""] * 5)


def calls(options):
    """Runs where Flax and Equinox are installed, which has our JAX and optax too."""
    python = (get_python_path("flax") if options.peers else None) or sys.executable
    command = [python, "-m", "benchmarks.state", f"--rounds={options.rounds}", *["--no-peers"] * (not options.peers)]
    subprocess.run(command, check=True, cwd=ROOT, env=os.environ | {"PYTHONPATH": str(ROOT / "src")})


def loops(options):
    print_table("Training loops", "Workload", "Plain JAX", "gradice", "× plain")
    for label, steps, seconds in [
        ("Trainer on vae", {"plain": vae.WORKLOADS["plain"](), "ours": trainer.benchmark_vae()}, 0.5),
        ("Trainer on tiny", {"plain": tiny.WORKLOADS["plain"](), "ours": trainer.benchmark_tiny()}, 0.2),
        ("a PES window", pes.make_contenders(), 0.1),
    ]:
        plain, ours, *_ = time_paired(steps, rounds=options.rounds, seconds=seconds).values()
        print_row(label, format_duration(plain.seconds), format_duration(ours.seconds), f"{ours.ratio:.2f}")


def start_up(options):
    print_table("Start-up", "Measure", "Result")
    seconds, equations = tracing.growth()
    print_row("a Python loop of 200 sites against 20: tracing time", f"{seconds:.1f} ×")
    print_row("the same: equations", f"{equations:.1f} ×")
    print_row("traces in two un-jitted calls of a loss", tracing.traces_in_two_calls())
    print_row("`import gradice`, after JAX and optax", f"{tracing.import_seconds():.2f} s")


SECTIONS = {
    "workloads": workloads,
    "simulators": simulators.report,
    "thresholds": thresholds.report,
    "default": default_estimator.report,
    "particles": particles.report,
    "calls": calls,
    "loops": loops,
    "variables": trainer.report,
    "branches": branches.report,
    "hmm": hmm.report,
    "es": es.report,
    "ppo": ppo.report,
    "gpt": gpt.report,
    "tune": tune.report,
    "start-up": start_up,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--rounds", type=int, default=21, help="turns for each contender")
    parser.add_argument("--cold-starts", type=int, default=3, help="fresh processes for each first call")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()!r}: choose from {', '.join(SECTIONS)}")
    print(f"Python {platform.python_version()}, JAX {jax.__version__}, {os.cpu_count()} cores, {jax.devices()[0]}")
    for section in options.sections or SECTIONS:
        SECTIONS[section](options)


if __name__ == "__main__":
    main()
