"""The likelihood of a hidden Markov model and its gradient: python -m benchmarks.hmm

It has 16 states with Normal emissions, and 32 sequences of 1,000 steps. The baseline is the faster of two forward
algorithms in plain JAX. Every contender is first checked to give the same value and gradient.
"""

import argparse
import contextlib
import importlib.util
import sys

import jax
import jax.numpy as jnp

import gradice as gd
from benchmarks import hmm_plain
from benchmarks.peers.install import get_python_path
from benchmarks.remote import Remote, Unavailable
from benchmarks.tables import format_duration, print_row, print_table
from benchmarks.timing import time_paired


def program(params, xs):
    with gd.plate("sequences", xs) as sequence, gd.marginalize("hmm"):

        def step(logits, x):
            state = gd.sample("state", gd.Categorical(logits=logits))
            gd.observe("x", gd.Normal(params["means"][state], jnp.exp(params["log_scales"][state])), x)
            return params["transition"][state], None

        gd.scan(step, params["start"], sequence)


def gradice_step():
    loss, key = gd.expectation(program), jax.random.key(0)
    return hmm_plain.checked_step(lambda params, xs: loss(params, xs, key=key))


def report(options):
    forms = {form.__name__: hmm_plain.checked_step(form) for form in (hmm_plain.scaled, hmm_plain.in_logs)}
    best = min(time_paired(forms, rounds=5).items(), key=lambda item: item[1].ratio)[0]
    steps = {f"plain JAX, {best}": forms[best], "gradice": gradice_step()}
    print_table("A hidden Markov model", "Contender", "Value and gradient", "× plain")
    with contextlib.ExitStack() as stack:
        try:
            if options.peers:
                python = sys.executable if importlib.util.find_spec("funsor") else get_python_path("numpyro")
                steps["NumPyro"] = stack.enter_context(Remote(python, "benchmarks.peers.numpyro_hmm", "hmm"))
        except Unavailable as reason:
            print_row("NumPyro", f"skipped: {reason}", "")
        for name, timing in time_paired(steps, rounds=options.rounds).items():
            print_row(name, format_duration(timing.seconds), f"{timing.ratio:,.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="turns for each contender")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    report(parser.parse_args())


if __name__ == "__main__":
    main()
