"""Random programs with discontinuities in continuous samples, against quasi-Monte Carlo quadrature.

Enumeration does not apply to them, so they have a grammar of their own: a chain of up to three stages. Each samples a
value, applies a discontinuous function, and passes both on. A program is written once, for NumPy and for JAX.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

import gradice as gd
from tests.soak.check import compare_with_exact
from tests.soak.grammar import WEIGHTS

QUADRATURE_TOLERANCE = 0.004
LAWS = {
    "normal": stats.norm,
    "uniform": stats.uniform,
    "exponential": stats.expon,
    "logistic": stats.logistic,
    "laplace": stats.laplace,
    "gumbel": stats.gumbel_r,
}
TRANSFORMS = {
    "identity": lambda xp, x: x,
    "negative": lambda xp, x: 0.5 - x,
    "exp": lambda xp, x: xp.exp(0.5 * x) - 1,
    "tanh": lambda xp, x: 2 * xp.tanh(0.5 * x),
    "maximum": lambda xp, x: xp.maximum(x, -1.5),
    "abs": lambda xp, x: xp.abs(x) - 0.7,
}
DISCONTINUITIES = {
    "above": lambda xp, x, level: 1.0 * (x > level),
    "interval": lambda xp, x, level: 1.0 * ((x > level - 0.5) & (x <= 0.5 * level + 0.6)),
    "reset": lambda xp, x, level: xp.where(x < level, x + 1.5, 0.3 * x),
    "gate": lambda xp, x, level: (2 + x) * (x >= level),
    "sign": lambda xp, x, level: xp.sign(x - level),
    "floor": lambda xp, x, level: xp.clip(xp.floor(x + level), -2, 2),
    "round": lambda xp, x, level: xp.cos(xp.round(0.7 * x - level)),
    "digitize": lambda xp, x, level: 0.5 * xp.digitize(x - level, xp.array([-0.8, 0.1, 0.9])),
}


@dataclasses.dataclass(frozen=True)
class Stage:
    """`coefficients` has a row for the location, the scale, the level and the cost."""

    law: str
    is_site: bool
    transform: str
    discontinuity: str
    level_reads: str
    coefficients: tuple


@dataclasses.dataclass(frozen=True)
class Chain:
    """With `loop`, the first stage is repeated as many times as there are stages."""

    stages: tuple
    loop: str | None


def generate_chain(seed):
    rng = np.random.default_rng(seed)

    def choose(*options):
        return options[rng.integers(len(options))]

    def generate_stage():
        law = choose("normal", "normal", "normal", *LAWS)
        coefficients = tuple(map(tuple, rng.uniform(-1, 1, (4, 5)).round(2).tolist()))
        forms = choose("identity", "identity", *TRANSFORMS), choose(*DISCONTINUITIES)
        return Stage(
            law, law == "normal" and choose(True, False), *forms, choose("nothing", "weights", "all"), coefficients
        )

    stages = tuple(generate_stage() for _ in range(choose(1, 2, 2, 3)))
    return Chain(stages, choose(None, None, "scan", "gd.scan") if stages[1:] else None)


def run_stage(xp, stage, weights, state, sample):
    """Returns the next state and a cost. `sample(location, scale)` makes the stage's value."""

    def combine(row, *terms):
        return row[0] + sum(coefficient * term for coefficient, term in zip(row[1:], terms, strict=False))

    location, scale, level, cost = stage.coefficients
    x = sample(xp.sin(combine(location, *weights, *state)), 1 + 0.4 * xp.sin(combine(scale, *weights, *state)))
    terms = {"nothing": (), "weights": weights, "all": (*weights, *state)}[stage.level_reads]
    value = TRANSFORMS[stage.transform](xp, x)
    step = DISCONTINUITIES[stage.discontinuity](xp, value, 0.6 * xp.sin(combine(level, *terms)))
    return (x, step), xp.tanh(step) + 0.5 * xp.sin(combine(cost, *weights, x, step))


def simulate(chain, weights, key):
    def run(stage, name, state, key):
        def sample(location, scale):
            if stage.is_site:
                return gd.sample(name, gd.Normal(location, scale))
            return location + scale * getattr(jax.random, stage.law)(key)

        return run_stage(jnp, stage, tuple(weights), state, sample)

    state, keys, total = (jnp.zeros(()),) * 2, jax.random.split(key, len(chain.stages)), 0
    if chain.loop:
        scan = gd.scan if chain.loop == "gd.scan" else jax.lax.scan
        return scan(functools.partial(run, chain.stages[0], "x"), state, keys)[1].sum()
    for index, stage in enumerate(chain.stages):
        state, cost = run(stage, f"x{index}", state, keys[index])
        total += cost
    return total


@functools.lru_cache(24)
def _get_noise(law, dimension, log2_count):
    return LAWS[law].ppf(stats.qmc.Sobol(3, rng=0).random_base2(log2_count)[:, dimension].clip(1e-9)).astype(np.float32)


def integrate(chain, weights, log2_count):
    state, total = (0.0, 0.0), 0.0
    for index, stage in enumerate(chain.stages):
        stage = chain.stages[0] if chain.loop else stage
        noise = _get_noise(stage.law, index, log2_count)
        state, cost = run_stage(np, stage, weights.tolist(), state, lambda loc, scale, x=noise: loc + scale * x)
        total += cost.mean(dtype=float)
    return total


def check_chain(chain):
    """The coarse quadrature can exceed its tolerance, or its step can span a kink. A finer one then decides."""
    loss = gd.expectation(functools.partial(simulate, chain))
    for log2_count, step in (18, 0.02), (21, 0.002):
        expected = _compute_exact(chain, log2_count, step)
        result = compare_with_exact(lambda: lambda weights, key: loss(weights, key), expected, QUADRATURE_TOLERANCE)
        if result.status != "biased":
            break
    return result


def _compute_exact(chain, log2_count, step):
    average = functools.partial(integrate, chain, log2_count=log2_count)
    weights, steps = np.array([*WEIGHTS.values()]), step * np.eye(len(WEIGHTS))
    return np.array([average(weights), *((average(weights + h) - average(weights - h)) / (2 * h.sum()) for h in steps)])
