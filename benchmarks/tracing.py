"""The costs that come before the first step: importing and tracing."""

import compileall
import statistics
import subprocess
import sys
import time

import jax

import gradice as gd
from gradice.core.tracing.jaxprs import get_bodies


def chain(logit, sites):
    z = 0.0
    for i in range(sites):
        z = gd.sample(f"z{i}", gd.Bernoulli(logits=logit + z), gd.Score(k=4))
        gd.cost(f"c{i}", z)


def count_equations(jaxpr):
    return sum(1 + sum(map(count_equations, get_bodies(equation))) for equation in jaxpr.eqns)


def trace_chain(sites):
    """The seconds that it takes to trace the gradient of a Python loop of sites, and its number of equations."""
    loss = gd.expectation(chain)
    start = time.perf_counter()
    jaxpr = jax.make_jaxpr(jax.grad(lambda logit, key: loss(logit, sites, key=key)))(0.0, jax.random.key(0))
    return time.perf_counter() - start, count_equations(jaxpr)


def growth(small=20, large=200, rounds=5):
    """The ratios of tracing time and of equations between two lengths."""
    trace_chain(small)
    pairs = [(trace_chain(small), trace_chain(large)) for _ in range(rounds)]
    return [statistics.median(b[i] / a[i] for a, b in pairs) for i in range(2)]


def traces_in_two_calls():
    calls = []
    loss = gd.expectation(lambda logit: (calls.append(None), chain(logit, 1)))
    for seed in range(2):
        loss(0.0, key=jax.random.key(seed))
    return len(calls)


def import_seconds(rounds=5):
    compileall.compile_dir(gd.__path__[0], quiet=1)  # as pip does when it installs
    code = "import time, jax, optax; t = time.perf_counter(); import gradice; print(time.perf_counter() - t)"
    return statistics.median(float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(rounds))
