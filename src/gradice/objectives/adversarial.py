"""Ready-made terms for generative adversarial networks.

`real_scores` and `fake_scores` are the discriminator's outputs before any sigmoid. Several for one example, as from a
patch discriminator, are averaged. Inside a plate they are one example's, and outside one their first axis is the batch.
"""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.arrays import widen
from gradice.core.checks import as_floats
from gradice.core.context import Context
from gradice.core.errors import ArgumentError
from gradice.distributions.arrays import promote_arrays
from gradice.objectives.algebra import term
from gradice.objectives.batches import reduce_per_example


def _as_scores(scores: ArrayLike) -> jax.Array:
    return widen(as_floats(scores, "A discriminator's scores"))


def _add_losses(real_losses: jax.Array, fake_losses: jax.Array) -> jax.Array:
    real, fake = reduce_per_example(jnp.mean, real_losses), reduce_per_example(jnp.mean, fake_losses)
    if real.shape != fake.shape:
        raise ArgumentError(
            f"real_scores and fake_scores must be for equally many examples, but have shapes {real_losses.shape} and "
            f"{fake_losses.shape}."
        )
    return jnp.add(*promote_arrays(real, fake))


@term
def minimax_discriminator_loss(context: Context, real_scores: ArrayLike, fake_scores: ArrayLike) -> jax.Array:
    """−log σ(real) − log(1 − σ(fake)), for logits of any shape (Goodfellow et al. 2014)."""
    return _add_losses(jax.nn.softplus(-_as_scores(real_scores)), jax.nn.softplus(_as_scores(fake_scores)))


@term
def minimax_generator_loss(context: Context, fake_scores: ArrayLike) -> jax.Array:
    """log(1 − σ(fake)), for logits of any shape. `gd.non_saturating_generator_loss` usually trains better."""
    return reduce_per_example(jnp.mean, jax.nn.log_sigmoid(-_as_scores(fake_scores)))


@term
def non_saturating_generator_loss(context: Context, fake_scores: ArrayLike) -> jax.Array:
    """−log σ(fake), for logits of any shape. It is the usual partner of `gd.minimax_discriminator_loss`."""
    return reduce_per_example(jnp.mean, jax.nn.softplus(-_as_scores(fake_scores)))


@term
def least_squares_discriminator_loss(context: Context, real_scores: ArrayLike, fake_scores: ArrayLike) -> jax.Array:
    """½ (real − 1)² + ½ fake², for scores of any shape (Mao et al. 2017)."""
    return _add_losses(jnp.square(_as_scores(real_scores) - 1), jnp.square(_as_scores(fake_scores))) / 2


@term
def least_squares_generator_loss(context: Context, fake_scores: ArrayLike) -> jax.Array:
    """½ (fake − 1)², for scores of any shape."""
    return reduce_per_example(jnp.mean, jnp.square(_as_scores(fake_scores) - 1)) / 2


@term
def hinge_discriminator_loss(context: Context, real_scores: ArrayLike, fake_scores: ArrayLike) -> jax.Array:
    """max(0, 1 − real) + max(0, 1 + fake), for scores of any shape (Lim and Ye 2017)."""
    return _add_losses(jax.nn.relu(1 - _as_scores(real_scores)), jax.nn.relu(1 + _as_scores(fake_scores)))


@term
def hinge_generator_loss(context: Context, fake_scores: ArrayLike) -> jax.Array:
    """−fake, for scores of any shape."""
    return reduce_per_example(jnp.mean, -_as_scores(fake_scores))
