"""The samplers of plain JAX programs. Each is written twice: with `jax.random`, and as a list of outcomes in NumPy."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from scipy.special import expit

from tests.soak.families import (
    CLASS_VALUES,
    LOGIT_SCALES,
    combine_classes,
    compute_normal_scale,
    get_class_value,
    list_bernoulli_outcomes,
    list_class_outcomes,
    list_quadrature_points,
    list_ranking_outcomes,
)

TRIAL_COUNT = 2


class Sampler(NamedTuple):
    """`sample(key, x)` returns floats with the shape of the parameter x, which is () unless `supports_batch`.

    `list_outcomes(x)` lists (value, probability).
    """

    sample: Callable
    list_outcomes: Callable
    supports_batch: bool = True


def _compute_logits(x):
    return x[..., None] * LOGIT_SCALES.copy()


def _compute_probabilities(x):
    return jax.nn.softmax(_compute_logits(x))


def _sample_bernoulli(key, x):
    return jax.random.bernoulli(key, jax.nn.sigmoid(x)).astype(float)


def _compare_uniform(key, x):
    return jnp.where(jax.random.uniform(key, x.shape) < jax.nn.sigmoid(x), 1.0, 0.0)


def _sample_categorical(key, x):
    return get_class_value(jax.random.categorical(key, _compute_logits(x)))


def _sample_choice(key, x):
    return jax.random.choice(key, jnp.asarray(CLASS_VALUES.copy()), p=_compute_probabilities(x))


def _sample_with_replacement(key, x):
    return combine_classes(jax.random.choice(key, 3, (2,), p=_compute_probabilities(x)))


def _sample_without_replacement(key, x):
    return combine_classes(jax.random.choice(key, 3, (2,), replace=False, p=_compute_probabilities(x)))


def _search_cumulative_sum(key, x):
    return get_class_value(jnp.searchsorted(jnp.cumsum(_compute_probabilities(x)), jax.random.uniform(key)))


def _count_comparisons(key, x):
    uniform = jax.random.uniform(key, x.shape)
    return get_class_value((uniform[..., None] > jnp.cumsum(_compute_probabilities(x), -1)).sum(-1))


def _sample_gumbel_max(key, x):
    logits = _compute_logits(x)
    return get_class_value(jnp.argmax(logits + jax.random.gumbel(key, logits.shape), -1))


def _sample_binomial(key, x):
    return jax.random.binomial(key, TRIAL_COUNT, jax.nn.sigmoid(x)) / TRIAL_COUNT


def _sample_multinomial(key, x):
    return jax.random.multinomial(key, TRIAL_COUNT, _compute_probabilities(x)) @ CLASS_VALUES.copy()


def _sample_truncated_poisson(key, x):
    return 0.5 * jnp.minimum(jax.random.poisson(key, jnp.exp(0.5 * x)), 2)


def _sample_truncated_geometric(key, x):
    return 0.5 * (jnp.minimum(jax.random.geometric(key, jax.nn.sigmoid(x)), 3) - 1)


def _sample_normal(key, x):
    return x + compute_normal_scale(x) * jax.random.normal(key, x.shape)


def _list_pair_outcomes(x):
    pairs = itertools.product(list_class_outcomes(x), repeat=2)
    return [(first - 0.5 * second, p * q) for (first, p), (second, q) in pairs]


def _list_binomial_outcomes(x):
    p = expit(x)
    return [(0.0, (1 - p) ** 2), (0.5, 2 * p * (1 - p)), (1.0, p**2)]


def _list_multinomial_outcomes(x):
    pairs = itertools.combinations_with_replacement(list_class_outcomes(x), TRIAL_COUNT)
    return [(first + second, p * q * (1 if first == second else 2)) for (first, p), (second, q) in pairs]


def _list_poisson_outcomes(x):
    rate = np.exp(0.5 * x)
    return [(0.0, np.exp(-rate)), (0.5, rate * np.exp(-rate)), (1.0, 1 - (1 + rate) * np.exp(-rate))]


def _list_geometric_outcomes(x):
    p = expit(x)
    return [(0.0, p), (0.5, p * (1 - p)), (1.0, (1 - p) ** 2)]


# A name that is also in `FAMILIES` has the same outcomes there.
SAMPLERS = {
    "Bernoulli": Sampler(_sample_bernoulli, list_bernoulli_outcomes),
    "uniform < p": Sampler(_compare_uniform, list_bernoulli_outcomes),
    "Categorical": Sampler(_sample_categorical, list_class_outcomes),
    "choice": Sampler(_sample_choice, list_class_outcomes, supports_batch=False),
    "choice with replacement": Sampler(_sample_with_replacement, _list_pair_outcomes, supports_batch=False),
    "choice without replacement": Sampler(_sample_without_replacement, list_ranking_outcomes, supports_batch=False),
    "searchsorted": Sampler(_search_cumulative_sum, list_class_outcomes, supports_batch=False),
    "sum of comparisons": Sampler(_count_comparisons, list_class_outcomes),
    "Gumbel-max": Sampler(_sample_gumbel_max, list_class_outcomes),
    "binomial": Sampler(_sample_binomial, _list_binomial_outcomes),
    "multinomial": Sampler(_sample_multinomial, _list_multinomial_outcomes),
    "poisson": Sampler(_sample_truncated_poisson, _list_poisson_outcomes),
    "geometric": Sampler(_sample_truncated_geometric, _list_geometric_outcomes),
    "Normal": Sampler(_sample_normal, list_quadrature_points),
}
