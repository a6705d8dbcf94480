"""A choice among n classes, as an index or as a one-hot vector."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.arrays import widen
from gradice.core.checks import as_constrained, as_floats, as_key, as_real
from gradice.core.errors import ArgumentError
from gradice.core.text import format_brief
from gradice.distributions import arrays
from gradice.distributions.base import Distribution
from gradice.distributions.boundaries import BoundaryTerm, describe_zero_mass, make_zero_mass_term

# Up to this many classes, one uniform picks a class and a comparison looks one up. Beyond it, a float32 cumulative sum
# is too coarse for the rare classes, and a gather is the cheaper.
_MAX_DENSE_CLASSES = 128
_MAX_UNROLLED_CLASSES = 4  # up to this many, sampling is one fused kernel instead of four, which matters in a loop


def sample_indices(key: jax.Array, mass: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
    """Draws indices `(*shape, *batch)` in proportion to `mass`, `(*batch, n)`."""
    batch, classes = (*shape, *mass.shape[:-1]), mass.shape[-1]
    mass = jnp.expand_dims(mass, range(len(shape)))
    if classes > _MAX_DENSE_CLASSES:
        return jnp.argmax(jnp.log(mass) + arrays.sample_gumbel(key, (*batch, classes), mass.dtype), -1)
    if classes <= _MAX_UNROLLED_CLASSES:
        *steps, total = itertools.accumulate(mass[..., i] for i in range(classes))
        level = arrays.sample_uniform(key, batch, mass.dtype) * total
        return sum(((level >= step).astype(int) for step in steps), jnp.zeros(batch, int))
    # A parallel cumulative sum may step up by a rounding error at a class of probability zero.
    edges = jnp.where(mass > 0, jnp.cumsum(mass, -1), 0)
    u = arrays.sample_uniform(key, (*batch, 1), mass.dtype)
    return jnp.argmax(u * edges.max(-1, keepdims=True) < edges, -1)


def _are_probabilities(p: Any) -> Any:
    # The tolerance is for a sum that rounds to just above 1, which normalization corrects.
    return (p >= 0) & (p <= 1.01) & (p.sum(-1, keepdims=True) > 0 if p.ndim else True)


class _Choice(Distribution):
    """What `Categorical` and `OneHot` share: everything but the encoding of a class."""

    def __init__(self, *positional: Any, logits: ArrayLike | None = None, probs: ArrayLike | None = None) -> None:
        name = type(self).__name__
        arrays.check_parameterization(name, positional, logits, probs)
        self._from_logits = probs is None
        if probs is None:
            self._parameter = as_floats(logits, f"{name}'s logits")
        else:
            self._parameter = as_constrained(probs, f"{name}'s probs", "in [0, 1], not all 0", _are_probabilities)
        if self._parameter.shape[-1:] in ((), (0,)):
            raise ArgumentError(f"{name} needs a last axis of one or more classes, not shape {self._parameter.shape}.")

    @property
    def logits(self) -> jax.Array:
        """The normalized log-probabilities, `(*batch_shape, n)`, in float32 at least."""
        if not self._from_logits:
            return arrays.compute_safe_log(self.probs)
        shifted = self._shift_logits()
        return shifted - jnp.log(jnp.exp(shifted).sum(-1, keepdims=True))

    @property
    def probs(self) -> jax.Array:
        """The normalized probabilities, `(*batch_shape, n)`, in float32 at least."""
        mass = self._compute_mass()
        return mass / mass.sum(-1, keepdims=True)

    def entropy(self) -> jax.Array:
        """The entropy in nats, of shape `batch_shape`."""
        return -arrays.multiply_log(self.probs, self.logits).sum(-1)

    def kl(self, other: Distribution) -> jax.Array:
        """KL(self ‖ other) in nats for a `Categorical` or `OneHot` over the same classes, of shape `batch_shape`."""
        other = arrays.check_same_family(self, other, _Choice)
        if other._class_count != self._class_count:
            raise ArgumentError(
                f"kl needs the same classes on both sides, not {self._class_count} and {other._class_count}."
            )
        return arrays.compute_relative_entropy(self.probs, self.logits, other.logits).sum(-1)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the parameter, less its last axis."""
        return self._parameter.shape[:-1]

    @property
    def _class_count(self) -> int:
        return self._parameter.shape[-1]

    def _compute_mass(self) -> jax.Array:
        """The probabilities, up to a factor."""
        return jnp.exp(self._shift_logits()) if self._from_logits else widen(self._parameter)

    def _shift_logits(self) -> jax.Array:
        """The logits less their maximum. Those of +inf share all the mass."""
        x = widen(self._parameter)
        return jnp.where(x == jnp.inf, 0, x - jax.lax.stop_gradient(x).max(-1, keepdims=True))

    def _outcome_log_probs(self) -> jax.Array:
        return self.logits

    def _outcome_probs(self) -> tuple[jax.Array, jax.Array]:
        return self.probs, self.logits != -jnp.inf if self._from_logits else jnp.ones(self._parameter.shape, bool)

    def _faults(self) -> dict[str, jax.Array]:
        checks = {f"its {self._parameter_names()[0]} hold NaN": jnp.isnan(self._parameter).any()}
        if self._from_logits:
            checks["its logits are all -inf, so no class is possible"] = (self._parameter == -jnp.inf).all(-1).any()
        return checks

    def _find_boundary_terms(self) -> list[tuple[str, BoundaryTerm]]:
        if self._from_logits:
            return []
        return [(describe_zero_mass("an entry of its probs is exactly 0"), make_zero_mass_term(self._parameter))]

    def _parameter_names(self) -> list[str]:
        return ["logits" if self._from_logits else "probs"]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._parameter_names()[0]}={format_brief(self._parameter)})"


class Categorical(_Choice):
    """Independent choices among n classes. A sample holds integers from 0 to n − 1, in the shape `batch_shape`.

    Args:
        logits: Unnormalized log-probabilities, `(*batch_shape, n)`. −inf rules a class out.
        probs: Probabilities, in place of `logits`. They are divided by their sum.
    """

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws integers of shape `(*shape, *batch_shape)`."""
        return sample_indices(as_key(key), self._compute_mass(), arrays.as_shape(shape))

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """The log-probability of each index in `value`. Anything but a class has −inf."""
        value = as_real(value, "The value of Categorical.log_prob")
        shape = arrays.find_common_shape(
            "The value and the batch of Categorical.log_prob", value.shape, self.batch_shape
        )
        index = value.astype(int)
        column, logits, classes = arrays.promote_ranks(index[..., None], self.logits, self.outcomes)
        if self._class_count <= _MAX_DENSE_CLASSES:
            selected = jnp.where(column == classes, logits, 0).sum(-1)
        else:
            selected = jnp.take_along_axis(logits, jnp.broadcast_to(index, shape)[..., None], -1, mode="clip")[..., 0]
        is_class = jnp.equal(*arrays.promote_arrays(index, value)) & (index >= 0) & (index < self._class_count)
        return jnp.where(jnp.broadcast_to(is_class, shape), selected, -jnp.inf)

    @property
    def mean(self) -> jax.Array:
        """The expected index, as floats of shape `batch_shape`."""
        return jnp.multiply(*arrays.promote_arrays(self.probs, self.outcomes)).sum(-1)

    @property
    def mode(self) -> jax.Array:
        """The index of the likeliest class."""
        return jnp.argmax(self._parameter, -1)

    @property
    def outcomes(self) -> jax.Array:
        """The integers from 0 to n − 1."""
        return jnp.arange(self._class_count)

    def _like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.batch_shape, jax.dtypes.canonicalize_dtype(int))


class OneHot(_Choice):
    """Independent choices among n classes. A sample holds one-hot floats, in the shape and dtype of the parameter.

    Unlike a `Categorical`, it can be relaxed, as `gd.GumbelSoftmax` does.

    Args:
        logits: Unnormalized log-probabilities, `(*batch_shape, n)`. −inf rules a class out.
        probs: Probabilities, in place of `logits`. They are divided by their sum.
    """

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws one-hot vectors of shape `(*shape, *batch_shape, n)`."""
        return self._encode(sample_indices(as_key(key), self._compute_mass(), arrays.as_shape(shape)))

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """Σ value · log p over the last axis. `value` may lie inside the simplex."""
        what = "The value of OneHot.log_prob"
        value, penalty = arrays.as_unit_interval(value, what)
        if value.shape[-1:] != (self._class_count,):
            raise ArgumentError(
                f"OneHot.log_prob needs a last axis of {self._class_count} classes, not shape {value.shape}. "
                "For indices, use gd.Categorical."
            )
        arrays.find_common_shape("The value and the batch of OneHot.log_prob", value.shape[:-1], self.batch_shape)
        value, logits, penalty = arrays.promote_arrays(value, self.logits, penalty)
        return (arrays.multiply_log(value, logits) + penalty).sum(-1)

    @property
    def mean(self) -> jax.Array:
        """The probabilities, with a sample's shape and dtype."""
        return self.probs.astype(self._parameter.dtype)

    @property
    def mode(self) -> jax.Array:
        """The likeliest class, one-hot."""
        return self._encode(jnp.argmax(self._parameter, -1))

    @property
    def outcomes(self) -> jax.Array:
        """The rows of the identity matrix, `(n, n)`."""
        return self._encode(jnp.arange(self._class_count))

    def _like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self._parameter.shape, self._parameter.dtype)

    def _encode(self, index: jax.Array) -> jax.Array:
        return jax.nn.one_hot(index, self._class_count, dtype=self._parameter.dtype)
