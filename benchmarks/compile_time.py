"""What a site costs before the first step, in a Python loop and in `gd.scan`: `python -m benchmarks.compile_time`.

Each figure is CPU time for the gradient of a chain of sites, in which each draw sets the next one's parameters.
"""

import argparse
import statistics
import time

import jax
import jax.numpy as jnp

import gradice as gd

SITES = {
    "Bernoulli, Score": lambda name, x: gd.sample(name, gd.Bernoulli(logits=x), gd.Score(k=4)),
    "Categorical, Score": lambda name, x: (
        gd.sample(name, gd.Categorical(logits=x * jnp.arange(3.0)), gd.Score(k=4)) / 2
    ),
    "Normal, Score": lambda name, x: gd.sample(name, gd.Normal(x, 1.0), gd.Score(k=4)),
    "Normal, Pathwise": lambda name, x: gd.sample(name, gd.Normal(x, 1.0), gd.Pathwise()),
}


def python_loop(site, length, weight):
    z = 0.0
    for i in range(length):
        z = site(f"z{i}", weight + z)
        gd.cost(f"c{i}", z)


def scan(site, length, weight):
    def step(z, _):
        gd.cost("c", z := site("z", weight + z))
        return z, None

    gd.scan(step, jnp.zeros(()), length=length)


def measure_time(function, *args):
    start = time.process_time()
    result = function(*args)
    return result, time.process_time() - start


def trace(loop, site, length):
    """The traced gradient of a new program, and the seconds that it took."""
    loss = gd.expectation(lambda weight: loop(site, length, weight))
    return measure_time(jax.jit(jax.grad(lambda weight, key: loss(weight, key=key))).trace, 0.0, jax.random.key(0))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, nargs="+", default=[5, 10, 20], help="the lengths of the chains")
    parser.add_argument("--rounds", type=int, default=3, help="tracing time is the median of this many")
    parser.add_argument("--trace-only", action="store_true", help="leave out lowering and XLA's compilation")
    options = parser.parse_args()

    print("| Loop | Site | Sites | Tracing | For each site | Lowering | XLA |\n|---|---|--:|--:|--:|--:|--:|")
    for loop in (python_loop, scan):
        for kind, site in SITES.items():
            trace(loop, site, 2)  # fills JAX's caches of its own functions, as any earlier program would have
            for length in options.sites:
                traces = [trace(loop, site, length) for _ in range(options.rounds)]
                seconds, later = statistics.median(seconds for _, seconds in traces), "|"
                if not options.trace_only:
                    lowered, lowering = measure_time(traces[0][0].lower)
                    later = f"{lowering:.2f} s | {measure_time(lowered.compile)[1]:.2f} s"
                cells = (
                    loop.__name__.replace("_", " "),
                    kind,
                    length,
                    f"{seconds:.2f} s",
                    f"{seconds / length * 1e3:.1f} ms",
                )
                print("|", " | ".join(map(str, (*cells, later))), "|", flush=True)


if __name__ == "__main__":
    main()
