"""The interface between distributions and estimators."""

from typing import NoReturn

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.errors import GradiceError
from gradice.core.pytrees import Node, is_traced, partition
from gradice.distributions.boundaries import BoundaryTerm


class UndefinedError(GradiceError, NotImplementedError):
    """A distribution does not implement a method that was called."""


class Distribution(Node):
    """A distribution, or a batch of independent ones. Subclass it to add your own.

    `sample` and `log_prob` are enough for `gd.Score`. Set `reparameterised` for `gd.Pathwise`, and define `outcomes`
    for `gd.Enumerate`. A distribution is a pytree of its attributes.

    Attributes:
        reparameterized: Whether `sample` is a differentiable function of the parameters, as `gd.Pathwise` needs.
    """

    reparameterised: bool = False

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws an array of shape `(*shape, *batch_shape, *event_shape)`."""
        self._undefined("sample(key, shape=())")

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """The log-probability or log-density of `value`, one for each member of the batch."""
        self._undefined("log_prob(value)")

    def sample_and_log_prob(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        """One sample and its `log_prob`. Define it if drawing gives a more accurate one, as for a squashed Normal."""
        value = self.sample(key)
        return value, self.log_prob(value)

    def entropy(self) -> jax.Array:
        """The entropy in nats, of shape `batch_shape`."""
        self._undefined("entropy()")

    def kl(self, other: "Distribution") -> jax.Array:
        """KL(self ‖ other) in nats, one for each member of the batch. `other` is of the same family."""
        self._undefined("kl(other)")

    @property
    def mean(self) -> jax.Array:
        """The expected value, shaped like a sample."""
        self._undefined("the property mean")

    @property
    def mode(self) -> jax.Array:
        """The likeliest value, with a sample's shape and dtype."""
        self._undefined("the property mode")

    @property
    def outcomes(self) -> jax.Array | None:
        """The n values that one member of the batch can take, `(n, *event_shape)`, or `None` if they are not finite.

        They must not depend on the parameters.
        """
        return None

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """The shape of the batch of independent members, which is that of `log_prob` for one sample."""
        return jax.eval_shape(lambda: self.log_prob(self.sample(jax.random.key(0)))).shape

    @property
    def event_shape(self) -> tuple[int, ...]:
        """The shape of one member's value."""
        return self._like().shape[len(self.batch_shape) :]

    def _like(self) -> jax.ShapeDtypeStruct:
        """The shape and dtype of one sample."""
        return jax.eval_shape(lambda: self.sample(jax.random.key(0)))

    def _listed_outcomes(self) -> int | None:
        """The length of `outcomes`, or `None` if there is no such list."""
        outcomes = jax.eval_shape(lambda: self.outcomes)
        return None if outcomes is None else outcomes.shape[0]

    def _outcome_log_probs(self) -> jax.Array:
        """The log-probability of each of `outcomes`, `(*batch_shape, n)`."""
        shape = self._like().shape
        return jax.vmap(lambda x: self.log_prob(jnp.broadcast_to(x, shape)), out_axes=-1)(self.outcomes)

    def _outcome_probs(self) -> tuple[jax.Array, jax.Array]:
        """The probability of each of `outcomes`, and whether it can matter to a derivative."""
        log_probs = self._outcome_log_probs()
        return jnp.exp(log_probs), log_probs != -jnp.inf

    def _parameter_names(self) -> list[str]:
        """A name for each array that the distribution holds, in the order of its leaves."""
        leaves = jax.tree.leaves_with_path(self)
        return [jax.tree_util.keystr(path).removeprefix(".") for path, leaf in leaves if is_traced(leaf)]

    def _faults(self) -> dict[str, jax.Array]:
        """Runtime checks for invalid parameters that the samples would not reveal: scalar booleans, by message."""
        return {}

    def _sampled_log_prob(self, value: jax.Array) -> jax.Array:
        """The log-probability that `sample` returns `value`. It differs only if `log_prob` is meant for data."""
        return self.log_prob(value)

    def _unscored(self) -> dict[str, list[jax.Array]]:
        """Arrays whose effect a score omits, such as the bounds of a support, by the error for their derivative."""
        return {}

    def _find_boundary_terms(self) -> list[tuple[str, BoundaryTerm]]:
        """The terms whose derivative must be zero for a score to be unbiased, each with its error message."""
        return []

    def _has_boundary_terms(self) -> bool:
        """Whether `_find_boundary_terms` lists any. It computes nothing."""
        if type(self)._find_boundary_terms is Distribution._find_boundary_terms:
            return False
        arrays, treedef = partition(self)
        return bool(jax.eval_shape(lambda x: [t.value for _, t in treedef.fill(x)._find_boundary_terms()], arrays))

    def _get_bounds(self) -> tuple[ArrayLike, ArrayLike] | None:
        """The least and the greatest value of an entry of a sample, or `None` if they are not known."""
        return None

    @property
    def _name(self) -> str:
        return type(self).__name__

    def _undefined(self, what: str) -> NoReturn:
        raise UndefinedError(f"{self._name} does not define {what}.")
