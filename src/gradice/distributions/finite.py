"""A finite distribution seen as D independent variables with n outcomes each."""

import functools
import math

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_float, widen
from gradice.distributions.base import Distribution
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.categorical import Categorical, OneHot
from gradice.distributions.structured.selection import Selection


def is_finite(distribution: Distribution) -> bool:
    """Whether `distribution` lists its outcomes."""
    return distribution._listed_outcomes() is not None


class OutcomeTable:
    """The batch of a finite distribution, flattened. An index `(..., D)` picks one outcome for each variable.

    Attributes:
        variable_count: D, the size of the batch.
        outcomes: n, the number of outcomes of each variable.
    """

    def __init__(self, distribution: Distribution) -> None:
        self._distribution = distribution
        self.variable_count = math.prod(distribution.batch_shape)
        self.outcomes = distribution._listed_outcomes() or 0

    def count_joint_outcomes(self, limit: int) -> int:
        """The number nᴰ of joint outcomes, or `limit` if that is less."""
        return min(self.outcomes ** min(self.variable_count, limit.bit_length()), limit)

    def compute_joint_log_probs(self) -> jax.Array:
        """The log-probabilities `(nᴰ,)` of the joint outcomes. They stay finite where a product rounds to zero."""
        logs = self.compute_log_probs()
        return functools.reduce(lambda a, b: (a[:, None] + b[None]).ravel(), logs, jnp.zeros(1, logs.dtype))

    def compute_log_probs(self) -> jax.Array:
        """The log-probabilities, `(D, n)`."""
        return widen(self._flatten_batch(self._distribution._outcome_log_probs()))

    def compute_probs(self) -> tuple[jax.Array, jax.Array]:
        """The probabilities, `(D, n)`, and which are possible. A zero in `probs=` is, since it has a derivative."""
        probs, possible = self._distribution._outcome_probs()
        return widen(self._flatten_batch(probs)), self._flatten_batch(possible)

    def check_total_mass(self) -> dict[str, jax.Array]:
        """A runtime check, in the format of `Draws.faults`, for probability mass outside the listed outcomes."""
        if isinstance(self._distribution, Bernoulli | Categorical | OneHot | Selection):  # these normalize themselves
            return {}
        log_probs = jax.lax.stop_gradient(self._flatten_batch(self._distribution._outcome_log_probs()))
        mass = jnp.exp(widen(log_probs)).sum(-1)
        # A formula with factorials, such as a binomial's, cancels terms of size n log n.
        cancellation_error = 2 * self.outcomes * math.log(self.outcomes + 1) * float(jnp.finfo(mass.dtype).eps)
        rounding = 1e-4 + cancellation_error + (4 * float(jnp.finfo(log_probs.dtype).eps) if is_float(log_probs) else 0)
        cause = f"the probabilities of the outcomes that {self._distribution._name} lists do not sum to 1"
        return {cause: (jnp.abs(mass - 1) > rounding).any()}

    def get_values(self, index: jax.Array) -> jax.Array:
        """The samples `(..., *sample_shape)` that `index` picks."""
        distribution, like = self._distribution, self._distribution._like()
        if isinstance(distribution, OneHot):  # avoids an n × n table
            values = distribution._encode(index)
        else:
            values = jnp.asarray(distribution.outcomes)[index]
        return values.reshape(index.shape[:-1] + like.shape).astype(like.dtype)

    def _flatten_batch(self, x: jax.Array) -> jax.Array:
        return x.reshape(self.variable_count, self.outcomes)
