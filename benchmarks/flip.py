"""Flip beside the other estimators: python -m benchmarks.flip PATH [SECTION ...]

PATH is mnist.npz as Keras downloads it. The section `mnist` reads the model that
`python -m benchmarks.mnist PATH --only leave-one-out` leaves in --out.
"""

import argparse
import functools
import itertools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.flatten_util import ravel_pytree

import gradice as gd
from benchmarks import mnist, rollout
from benchmarks.deep_vaes import VAES
from benchmarks.steps import ADAM, make_plain_step
from benchmarks.tables import format_duration, print_row, print_table
from benchmarks.timing import time_paired

RIVALS = {"leave-one-out, k = 2": gd.Score(k=2), "Flip()": gd.Flip()}
WALK_STEPS, WALK_SCALE = 100, 200.0


def benchmark_mnist(options):
    checkpoint = mnist.Results(options.out, {}).checkpoint
    rows = mnist.compare_with_numpyro([gd.Flip(), gd.DisARM()], checkpoint, options.grey, draws=100, seed=0)
    print(f"\n### MNIST, at the leave-one-out model\n\n{mnist.format_variance_table(rows)}", flush=True)


def walk(scale):
    """From Arya et al. 2022: go up with the probability exp(−x / scale), and otherwise down. The cost is x²."""

    def step(x, _):
        return x + 2 * gd.sample("up", gd.Bernoulli(probs=jnp.exp(-x / scale))) - 1, None

    gd.cost("square", gd.scan(step, 0.0, length=WALK_STEPS)[0] ** 2)


def exact_walk(scale):
    """The expected cost, from the distribution of x at each step."""
    x = jnp.arange(WALK_STEPS + 1.0)
    up = jnp.exp(-x / scale)

    def step(mass, _):
        return jnp.roll(mass * up, 1) + jnp.roll(mass * (1 - up), -1), None

    return jax.lax.scan(step, (x == 0) * 1.0, length=WALK_STEPS)[0] @ x**2


def gradients(program, estimator, args, draws):
    """`draws` estimates of the gradient, one a row."""
    gradient = jax.grad(gd.expectation(program, estimators={"*": estimator}))
    keys = jax.random.split(jax.random.key(0), draws)
    return np.asarray(jax.jit(jax.vmap(lambda key: ravel_pytree(gradient(*args, key=key))[0]))(keys))


def benchmark_walk(options):
    print_table(f"The walk, whose derivative is {jax.grad(exact_walk)(WALK_SCALE):.2f}", "Method", "Mean", "Deviation")
    for name, estimator in RIVALS.items():
        estimates = gradients(walk, estimator, [WALK_SCALE], 20_000)
        print_row(name, f"{estimates.mean():.2f}", f"{estimates.std():.2f}")


def make_rollout(steps):
    return functools.partial(rollout.program, steps=steps, k=2)


def benchmark_rollout(options):
    print_table("Variance on rollouts", "Steps", *RIVALS, "Ratio")
    for steps in (32, 128):
        variances = [gradients(make_rollout(steps), e, rollout.inputs(), 100).var(0).mean() for e in RIVALS.values()]
        print_row(steps, *(f"{variance:.3g}" for variance in variances), f"{variances[1] / variances[0]:.2f}")


def trained_elbo(program, params, estimator, grey, steps):
    loss = gd.expectation(program)

    @jax.jit(donate_argnums=(0, 1))
    def update(params, moments, images, step):
        grads = jax.grad(loss)(params, images, estimator, key=jax.random.key(step))
        updates, moments = ADAM.update(grads, moments)
        return optax.apply_updates(params, updates), moments

    moments = ADAM.init(params)
    for step, images in enumerate(itertools.islice(mnist.batches(grey, 0), steps)):
        params, moments = update(params, moments, images, step)
    held = mnist.binarize(grey[: mnist.EVALUATION_IMAGES], np.random.default_rng(0))
    return -float(loss(params, held, gd.Score(k=1), key=jax.random.key(steps)))


def benchmark_vaes(options):
    print_table(f"ELBO after {options.steps:,} steps", "Model", "Method", "ELBO")
    for (model, (program, weights)), (name, estimator) in itertools.product(VAES.items(), RIVALS.items()):
        print_row(model, name, f"{trained_elbo(program, weights(), estimator, options.grey, options.steps):.1f}")


def times(options):
    images = jnp.asarray(next(mnist.batches(options.grey, 0)))
    workloads = {
        **{name: (functools.partial(program, estimator=None), w(), images) for name, (program, w) in VAES.items()},
        "walk": (lambda scale, _: walk(scale), jnp.float32(WALK_SCALE), None),
        **{f"rollout, T = {steps}": (make_rollout(steps), *rollout.inputs()) for steps in (32, 128)},
    }
    print_table("Time of a training step", "Workload", *RIVALS, "Ratio")
    for name, (program, params, data) in workloads.items():
        losses = {method: gd.expectation(program, estimators={"*": e}) for method, e in RIVALS.items()}
        steps = {m: make_plain_step(lambda p, x, key, f=f: f(p, x, key=key), params, data) for m, f in losses.items()}
        rival, flip = time_paired(steps).values()
        print_row(name, format_duration(rival.seconds), format_duration(flip.seconds), f"{flip.ratio:.2f}")


SECTIONS = {
    "mnist": benchmark_mnist,
    "times": times,
    "walk": benchmark_walk,
    "rollout": benchmark_rollout,
    "vaes": benchmark_vaes,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, metavar="PATH")
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=f"any of {', '.join(SECTIONS)}; all by default")
    parser.add_argument("--out", type=Path, default=Path("build/mnist"), metavar="DIR")
    parser.add_argument("--steps", type=int, default=3000, help="the training steps in the section vaes")
    options = parser.parse_args()
    sections = options.sections or list(SECTIONS)
    if unknown := set(sections) - set(SECTIONS):
        parser.error(f"no section {unknown.pop()!r}: choose from {', '.join(SECTIONS)}")
    if "mnist" in sections and not mnist.Results(options.out, {}).checkpoint.exists():
        parser.error(
            f"{options.out} has no model. First run: python -m benchmarks.mnist PATH --only {mnist.REFERENCE_METHOD}"
        )
    try:
        options.grey = mnist.load_images(options.path)
    except (OSError, KeyError, TypeError, ValueError) as error:
        parser.error(f"{options.path} is not mnist.npz: {error}")
    for section in sections:
        SECTIONS[section](options)


if __name__ == "__main__":
    main()
