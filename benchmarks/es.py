"""Evolution strategies on a 784-512-512-10 network, with 128 members and a batch of 8: python -m benchmarks.es

A step is one gradient and one update by SGD. The limit is a plain forward pass on 128 × 8 rows. The peer is evosax's
Open_ES, which is first checked to find gradice's gradient when it is given gradice's members.
With --model NAME it instead takes one step on a pretrained language model, and reports the process's peak memory.
"""

import argparse
import functools
import importlib.util
import itertools
import resource
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import gradice as gd
from benchmarks.tables import format_duration, print_row, print_table
from benchmarks.timing import time_paired

SIZES, K, BATCH, SIGMA, RATE = (784, 512, 512, 10), 128, 8, 0.01, 1e-4
CHUNK = 32
KEY = jax.random.key(0)


def inputs(sizes=SIZES, rows=BATCH):
    rng = np.random.default_rng(0)
    layers = [(rng.normal(size=(n, m)) / n**0.5, np.zeros(m)) for n, m in itertools.pairwise(sizes)]
    images, labels = rng.normal(size=(rows, sizes[0])), rng.integers(sizes[-1], size=rows)
    return jax.tree.map(jnp.asarray, (layers, images, labels))


def cross_entropy(layers, x, label):
    for weight, bias in layers[:-1]:
        x = jax.nn.relu(x @ weight + bias)
    return -jax.nn.log_softmax(x @ layers[-1][0] + layers[-1][1])[label]


def mean_cost(layers, images, labels):
    return jax.vmap(cross_entropy, (None, 0, 0))(layers, images, labels).mean()


def program(layers, images, labels, k=K, **options):
    member = gd.perturb("weights", layers, SIGMA, k, **options)
    with gd.plate("data", (images, labels)) as (x, label):
        gd.cost("cross-entropy", cross_entropy(member, x, label))
    return member


def gradice_update(**options):
    gradient = jax.grad(gd.expectation(functools.partial(program, **options)))

    def update(layers, images, labels, key):
        return jax.tree.map(lambda w, g: w - RATE * g, layers, gradient(layers, images, labels, key=key))

    return update


def open_es(layers, rate):
    from evosax.algorithms import Open_ES
    from evosax.core.fitness_shaping import identity_fitness_shaping_fn

    strategy = Open_ES(
        K,
        layers,
        optimizer=optax.sgd(rate),
        std_schedule=optax.constant_schedule(SIGMA),
        fitness_shaping_fn=identity_fitness_shaping_fn,
    )
    return strategy, strategy.init(KEY, layers, strategy.default_params)


def told(strategy, state, members, images, labels):
    costs = jax.vmap(mean_cost, (0, None, None))(members, images, labels)
    return strategy.tell(KEY, members, costs, state, strategy.default_params)[0]


def evosax_update(layers):
    strategy, start = open_es(layers, RATE)

    def update(state, images, labels, key):
        members, state = strategy.ask(key, state, strategy.default_params)
        return told(strategy, state, members, images, labels)

    return update, start


def check():
    """On a small network, evosax's update from our members is minus our gradient."""
    layers, *batch = inputs((12, 8, 10))
    strategy, start = open_es(layers, 1.0)
    for rank in (None, 1):
        gradient = jax.jit(jax.grad(gd.expectation(functools.partial(program, rank=rank), has_aux=True), has_aux=True))
        grads, aux = gradient(layers, *batch, key=KEY)
        members = jax.tree.map(lambda x: x.array, aux.output, is_leaf=lambda x: isinstance(x, gd.Plated))
        theirs = start.mean - told(strategy, start, members, *batch).mean
        np.testing.assert_allclose(ravel_pytree(grads)[0], theirs, atol=2e-3)


def compiled(function, *args):
    """A step, and its temporary memory in bytes."""
    ready = jax.jit(function).lower(*args).compile()
    return functools.partial(ready, *args), ready.memory_analysis().temp_size_in_bytes


def report(options):
    layers, *batch = inputs()
    contenders = {
        f"a forward pass on {K * BATCH:,} rows": compiled(mean_cost, *inputs(rows=K * BATCH)),
        "gradice, rank 1": compiled(gradice_update(rank=1), layers, *batch, KEY),
        f"gradice, rank 1, chunk {CHUNK}": compiled(gradice_update(rank=1, chunk=CHUNK), layers, *batch, KEY),
        "gradice, full rank": compiled(gradice_update(), layers, *batch, KEY),
    }
    has_peer = options.peers and importlib.util.find_spec("evosax")
    if has_peer:
        check()
        contenders["evosax"] = compiled(*evosax_update(layers), *batch, KEY)
    timings = time_paired({name: step for name, (step, _) in contenders.items()}, rounds=min(options.rounds, 9))
    print_table("Evolution strategies", "Contender", "Step", "× forward pass", "× rank 1", "Memory")
    for name, timing in timings.items():
        ratios = timing.ratio, timing.ratio / timings["gradice, rank 1"].ratio
        print_row(
            name,
            format_duration(timing.seconds),
            *(f"{x:,.2f}" for x in ratios),
            f"{contenders[name][1] / 1e6:,.1f} MB",
        )
    if options.peers and not has_peer:
        print_row("evosax", "skipped: it is not installed. The extra `dev` has it.", "", "", "")

    print_table(f"Memory with chunk={CHUNK}", "Noise", "k = 64", "k = 4,096", "Ratio")
    for name, rank in ("rank 1", 1), ("full rank", None):
        small, large = (
            compiled(gradice_update(k=k, rank=rank, chunk=CHUNK), layers, *batch, KEY)[1] for k in (64, 4096)
        )
        print_row(name, f"{small / 1e6:,.1f} MB", f"{large / 1e6:,.1f} MB", f"{large / small:.2f}")


def language_model(name):
    """One step with 64 members of rank 1, each of which reads the same 32 tokens."""
    from gradice import lm

    def next_token(model, tokens):
        with gd.use_values(model, gd.perturb("weights", model, 1e-3, k=64, rank=1)):
            gd.cost("surprise", -gd.Categorical(logits=model(tokens[:-1])).log_prob(tokens[1:]).mean())

    model = lm.load(name)
    optimizer, loss = gd.Optimizer(model, optax.sgd(1e-6)), gd.expectation(next_token)

    @gd.jit
    def step(tokens):
        value, grads = gd.value_and_grad(loss)(model, tokens)
        optimizer.update(grads)
        return value

    value = float(step(np.arange(33)))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print_table("One step on a language model, with k = 64 and rank 1", "Model", "Cost", "Peak memory of the process")
    print_row(name, f"{value:.2f}", f"{peak / 1e9:.2f} GB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9, help="turns for each contender, up to 9")
    parser.add_argument("--no-peers", dest="peers", action="store_false")
    parser.add_argument("--model", metavar="NAME", help="measure only this language model, such as distilgpt2")
    options = parser.parse_args()
    report(options) if options.model is None else language_model(options.model)


if __name__ == "__main__":
    main()
