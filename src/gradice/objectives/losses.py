"""Ready-made terms for likelihoods and distances.

Inside a plate their inputs are one example's. Outside one, each input's first axis is the batch.
"""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from gradice.core.arrays import widen
from gradice.core.checks import as_floats, as_real
from gradice.core.context import Context
from gradice.core.errors import ArgumentError
from gradice.distributions.adapter import as_distribution
from gradice.distributions.arrays import as_unit_interval, find_common_dtype, multiply_log, promote_arrays
from gradice.objectives.algebra import term
from gradice.objectives.batches import reduce_per_example


def _as_matching_pair(**pair: Any) -> tuple[jax.Array, jax.Array]:
    """Two float arrays of one shape. Broadcasting `(n, 1)` against `(n,)` would compare every pair of examples."""
    (first_name, first), (second_name, second) = ((name, widen(as_floats(x, name))) for name, x in pair.items())
    if first.shape != second.shape:
        raise ArgumentError(
            f"{first_name} and {second_name} must have one shape, not {first.shape} and {second.shape}."
        )
    dtype = find_common_dtype(first, second)
    return first.astype(dtype), second.astype(dtype)


@term
def cross_entropy(context: Context, logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """−log softmax(logits)[label], summed over any positions within an example.

    Args:
        context: The training context.
        logits: Shape `(..., classes)`.
        labels: Integers of shape `(...)`, or probabilities of shape `(..., classes)`. An integer that is no class
            gives NaN.
    """
    logits, given, labels = widen(as_floats(logits, "logits")), labels, as_real(labels, "labels")
    if logits.shape[-1:] < (2,):
        raise ArgumentError(
            f"cross_entropy needs logits for two or more classes on their last axis, not shape {logits.shape}. "
            "For one logit, use gd.binary_cross_entropy."
        )
    if labels.shape == logits.shape:
        _, penalty = as_unit_interval(given, "Labels of the logits' shape are probabilities, and")
        losses = (
            penalty.astype(logits.dtype) - multiply_log(labels.astype(logits.dtype), jax.nn.log_softmax(logits))
        ).sum(-1)
    elif labels.shape == logits.shape[:-1] and jnp.issubdtype(labels.dtype, jnp.integer):
        losses = optax.softmax_cross_entropy_with_integer_labels(logits, labels)
        losses = jnp.where(labels < 0, jnp.nan, losses)  # -1, a common padding, would count as the last class
    else:
        raise ArgumentError(
            f"For logits of shape {logits.shape}, labels must be integers of shape {logits.shape[:-1]} or "
            f"probabilities of shape {logits.shape}, not {labels.dtype} of shape {labels.shape}."
        )
    return reduce_per_example(jnp.sum, losses)


@term
def binary_cross_entropy(context: Context, logits: ArrayLike, labels: ArrayLike) -> jax.Array:
    """−y log σ(logits) − (1 − y) log σ(−logits), summed over an example's entries.

    Args:
        context: The training context.
        logits: Any shape.
        labels: The targets y, from 0 to 1, of the same shape.
    """
    losses = optax.sigmoid_binary_cross_entropy(*_as_matching_pair(logits=logits, labels=labels))
    return reduce_per_example(jnp.sum, losses + as_unit_interval(labels, "labels")[1].astype(losses.dtype))


@term
def kl_divergence(context: Context, q: Any, prior: Any) -> jax.Array:
    """KL(q ‖ prior), summed over an example's latent variables.

    Args:
        context: The training context.
        q: A distribution with any batch shape.
        prior: A distribution of the same family, whose batch shape broadcasts to that of `q`.
    """
    q, prior = as_distribution(q), as_distribution(prior)
    divergence = q.kl(prior)
    if divergence.shape != q.batch_shape:
        raise ArgumentError(
            f"The prior's batch shape {prior.batch_shape} does not broadcast to that of q, {q.batch_shape}. "
            "In a plate, give the prior of one example."
        )
    return reduce_per_example(jnp.sum, divergence)


@term
def l1_loss(context: Context, prediction: ArrayLike, target: ArrayLike) -> jax.Array:
    """|prediction − target|, averaged over an example's entries.

    Args:
        context: The training context.
        prediction: Any shape.
        target: The same shape.
    """
    return _compute_mean_distance(prediction=prediction, target=target)


@term
def l2_loss(context: Context, prediction: ArrayLike, target: ArrayLike) -> jax.Array:
    """½ (prediction − target)², as in `optax.l2_loss`, averaged over an example's entries.

    Args:
        context: The training context.
        prediction: Any shape.
        target: The same shape.
    """
    return reduce_per_example(jnp.mean, optax.l2_loss(*_as_matching_pair(prediction=prediction, target=target)))


@term
def feature_matching(context: Context, fake_features: Any, real_features: Any) -> jax.Array:
    """The mean absolute difference of a discriminator's features on paired examples, summed over layers.

    Args:
        context: The training context.
        fake_features: An array of any shape, or a list or other pytree with one for each layer.
        real_features: The same structure and shapes.
    """
    fake, real = jax.tree.leaves(fake_features), jax.tree.leaves(real_features)
    structures = [jax.tree.structure(features) for features in (fake_features, real_features)]
    if len(set(structures)) > 1 or not fake:
        raise ArgumentError(
            f"fake_features and real_features must hold the same layers, one or more, not {structures}."
        )
    layers = [_compute_mean_distance(fake_features=a, real_features=b) for a, b in zip(fake, real, strict=True)]
    if len(shapes := {layer.shape for layer in layers}) > 1:
        raise ArgumentError(f"The layers of features must hold the same examples, but their batches are {shapes}.")
    return jnp.stack(promote_arrays(*layers)).sum(0)


def _compute_mean_distance(**pair: Any) -> jax.Array:
    first, second = _as_matching_pair(**pair)
    return reduce_per_example(jnp.mean, jnp.abs(first - second))
