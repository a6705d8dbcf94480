"""`gd.Trainer` on a workload, with its shuffling, checks and history."""

import time

import jax.numpy as jnp

import gradice as gd
from benchmarks import tiny, vae
from benchmarks.steps import ADAM
from benchmarks.tables import format_duration, print_row, print_table
from benchmarks.timing import time_paired


class Fit:
    """A contender that takes all its steps in one call of `fit`."""

    def __init__(self, program, params, data=None, batch_size=None):
        self.trainer, self.data, self.batch_size = gd.Trainer(program, params, ADAM), data, batch_size

    def seconds_per_call(self, calls):
        start = time.perf_counter()
        self.trainer.fit(self.data, steps=self.trainer.step + calls, batch_size=self.batch_size, progress=False)
        return (time.perf_counter() - start) / calls


def benchmark_vae():
    params, images = vae.inputs()
    return Fit(vae.program, params, jnp.tile(images, (50, 1)), vae.BATCH)


def benchmark_tiny():
    logits, target = tiny.inputs()
    return Fit(lambda logits: tiny.program(logits, target), logits)


def benchmark_small_variables(count):
    """Each variable is so small that a step's time is all in starting kernels."""
    model = [gd.TrainVar(jnp.ones(4)) for _ in range(count)]
    return Fit(lambda model: gd.cost("squares", sum((v.value**2).sum() for v in model)), model)


def report(options):
    """Compiling the larger model takes about a minute. The turns are long, as each call of `fit` copies the model."""
    print_table("Many small variables", "Variables", "Step", "× 100 variables")
    timings = time_paired(
        {count: benchmark_small_variables(count) for count in (100, 1000)}, rounds=min(options.rounds, 5), seconds=3
    )
    for count, timing in timings.items():
        print_row(f"{count:,}", format_duration(timing.seconds), f"{timing.ratio:.1f}")
