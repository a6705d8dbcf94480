"""The distributions of random programs. Each is written twice: with gradice, and as a list of outcomes in NumPy.

A family maps a scalar parameter x to a distribution, and a sample of it to a scalar.
"""

import itertools
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit, ndtr, softmax

import gradice as gd

# JAX gets copies of these. Version 0.12.2 remembers the dtype that it gave an array, even once 64-bit mode has changed.
LOGIT_SCALES, CLASS_VALUES = np.array([1.0, 0.0, -0.5]), np.array([1.0, -0.5, 0.25])
SEQUENCES = [(0,), (1, 0), (1, 1, 0), (1, 1, 1)]  # of at most three tokens, where 0 is the stop token


class Family(NamedTuple):
    """`sample(name, x, estimator)` is a site. `list_outcomes(x)` lists (value, probability, *additional costs)."""

    sample: Callable
    list_outcomes: Callable
    create_distribution: Callable | None = None


def _create_family(create_distribution, list_outcomes, to_scalar=lambda z: z):
    def sample(name, x, estimator):
        return to_scalar(gd.sample(name, create_distribution(x), estimator))

    return Family(sample, list_outcomes, create_distribution)


def _list_binary_outcomes(p):
    return [(0.0, 1 - p), (1.0, p)]


def list_bernoulli_outcomes(x):
    return _list_binary_outcomes(expit(x))


def _list_vector_outcomes(x):
    pairs = itertools.product(list_bernoulli_outcomes(x), list_bernoulli_outcomes(-0.5 * x))
    return [(_combine_bits((y, z)), p * q) for (y, p), (z, q) in pairs]


def _combine_bits(z):
    return z[0] - 0.5 * z[1] + z[0] * z[1]


def list_class_outcomes(x, class_count=3):
    probabilities = softmax(np.multiply.outer(LOGIT_SCALES[:class_count], x), 0)
    return list(zip(CLASS_VALUES[:class_count], probabilities, strict=True))


def _list_subset_outcomes(x):
    """Selecting two of three items is omitting one."""
    return [(CLASS_VALUES.sum() - value, p) for value, p in list_class_outcomes(-x)]


def list_ranking_outcomes(x):
    pairs = itertools.permutations(list_class_outcomes(x), 2)
    return [(first - 0.5 * second, p * q / (1 - p)) for (first, p), (second, q) in pairs]


def get_class_value(index):
    return jnp.asarray(CLASS_VALUES.copy())[index]


def combine_classes(indices):
    return get_class_value(indices[0]) - 0.5 * get_class_value(indices[1])


def _is_positive(x):
    return (x > 0).astype(float)


class TwoPoints(gd.Distribution):
    """loc ± ½: reparameterised, with a finite support."""

    reparameterised = True

    def __init__(self, loc):
        self.loc = loc

    def sample(self, key, shape=()):
        return self.loc + jax.random.bernoulli(key, shape=shape) - 0.5


def compute_normal_scale(x):
    """Small enough that a few quadrature points integrate most programs to within the check's tolerance."""
    return 0.2 + 0.05 * x


def _create_normal(x):
    return gd.Normal(x, compute_normal_scale(x))


def list_quadrature_points(x, point_count=8, density_cost=False):
    scale, (points, weights) = compute_normal_scale(x), np.polynomial.hermite_e.hermegauss(point_count)
    log_normalizer = np.log(scale * np.sqrt(2 * np.pi))
    return [
        (x + scale * point, weight / weights.sum(), density_cost * (-0.5 * point**2 - log_normalizer))
        for point, weight in zip(points, weights, strict=True)
    ]


def _sample_with_density_cost(name, x, estimator):
    z, log_q = gd.sample_and_log_prob(name, _create_normal(x), estimator)
    gd.cost(f"{name} density", log_q)
    return z


class CountingDecoder:
    """A decoder of two tokens. After it has read n ones, the logit of another is 1 + x · cos(n)."""

    def __init__(self, x):
        self.x = x

    def start(self, capacity):
        return jnp.zeros(())

    def extend(self, state, tokens, mask):
        counts = state + jnp.cumsum(tokens * mask)
        return (1 + self.x * jnp.cos(counts))[:, None] * np.arange(2, dtype=np.float32), counts[-1]


def _generate_sequence(name, x, estimator, penalty=False):
    y = gd.generate(name, CountingDecoder(x), np.zeros(1, int), 3, estimator, stop=0)
    if penalty:
        gd.kl_penalty(f"{name} penalty", y, CountingDecoder(-1.0))
    return 0.5 * y.tokens.sum() - 0.5


def _list_sequence_outcomes(x):
    def compute_probability(sequence):
        return np.prod([expit((2 * token - 1) * (1 + x * np.cos(n))) for n, token in enumerate(sequence)], 0)

    return [(0.5 * sum(sequence) - 0.5, compute_probability(sequence)) for sequence in SEQUENCES]


def _list_penalized_outcomes(x):
    pairs = zip(_list_sequence_outcomes(x), _list_sequence_outcomes(-1.0), strict=True)
    return [(value, p, np.log(p / q)) for (value, p), (_, q) in pairs]


def _sample_externally(name, x, estimator, *, on_policy=False, untracked=False):
    """A Bernoulli sample that is passed as `drawn=`. Its probability is ½, or with `on_policy`, the site's.

    With `untracked`, the program reads the external sample and not the site's value, so no dataflow links the two.
    """
    p = jax.nn.sigmoid(jax.lax.stop_gradient(x)) if on_policy else 0.5
    external = (jax.random.uniform(gd.key()) < p).astype(float)
    z = gd.sample(name, gd.Bernoulli(logits=x), estimator, drawn=gd.Drawn(external, None if on_policy else np.log(0.5)))
    return external if untracked else z


FAMILIES = {
    "Bernoulli": _create_family(lambda x: gd.Bernoulli(logits=x), list_bernoulli_outcomes),
    "Bernoulli vector": _create_family(
        lambda x: gd.Bernoulli(logits=x * LOGIT_SCALES[::2]), _list_vector_outcomes, _combine_bits
    ),
    "Categorical": _create_family(
        lambda x: gd.Categorical(logits=x * LOGIT_SCALES.copy()), list_class_outcomes, get_class_value
    ),
    "binary Categorical": _create_family(
        lambda x: gd.Categorical(logits=x * LOGIT_SCALES[:2]),
        partial(list_class_outcomes, class_count=2),
        get_class_value,
    ),
    "OneHot": _create_family(
        lambda x: gd.OneHot(logits=x * LOGIT_SCALES.copy()), list_class_outcomes, lambda z: z @ CLASS_VALUES.copy()
    ),
    "Subset": _create_family(
        lambda x: gd.Subset(logits=x * LOGIT_SCALES.copy(), size=2),
        _list_subset_outcomes,
        lambda z: z @ CLASS_VALUES.copy(),
    ),
    "Ranking": _create_family(
        lambda x: gd.Ranking(logits=x * LOGIT_SCALES.copy(), size=2), list_ranking_outcomes, combine_classes
    ),
    "Argmax": _create_family(lambda x: gd.Argmax(_is_positive, x), lambda x: _list_binary_outcomes(ndtr(x))),
    "sign": _create_family(
        lambda x: gd.Normal(x, 1 + 0.2 * x), lambda x: _list_binary_outcomes(ndtr(x / (1 + 0.2 * x))), _is_positive
    ),
    "generate": Family(_generate_sequence, _list_sequence_outcomes),
    "kl_penalty": Family(partial(_generate_sequence, penalty=True), _list_penalized_outcomes),
    "external": Family(_sample_externally, list_bernoulli_outcomes),
    "external, untracked": Family(partial(_sample_externally, untracked=True), list_bernoulli_outcomes),
    "external, on-policy": Family(partial(_sample_externally, on_policy=True, untracked=True), list_bernoulli_outcomes),
    "two points": _create_family(TwoPoints, lambda x: [(x - 0.5, 0.5), (x + 0.5, 0.5)]),
    "Normal": _create_family(_create_normal, list_quadrature_points),
    "density": Family(_sample_with_density_cost, partial(list_quadrature_points, density_cost=True)),
}
EXTERNAL = ("external", "external, untracked", "external, on-policy")
QUADRATURE = ("Normal", "density")
PATHWISE = ("two points", *QUADRATURE)  # their values have derivatives
