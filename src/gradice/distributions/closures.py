"""Distributions that hold traced arrays in closures, as a flow's conditioner does.

The engine sees a distribution as the leaves of a pytree. Tracing its methods turns what they close over into leaves.
"""

import contextlib
import functools
import math
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from gradice.core.errors import ArgumentError
from gradice.core.pytrees import partition
from gradice.core.tracing.markers import get_key_type
from gradice.core.tracing.traced_functions import trace_closure
from gradice.distributions import arrays
from gradice.distributions.base import Distribution
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.boundaries import BoundaryTerm
from gradice.distributions.categorical import Categorical, OneHot
from gradice.distributions.normal import Normal


def convert_closures(distribution: Distribution, *, joint: bool = False) -> tuple[Distribution, jax.ShapeDtypeStruct]:
    """A distribution that has all its traced arrays as leaves, and the type of its samples.

    With `joint` it keeps its `sample_and_log_prob`, which takes longer to trace.
    """
    if type(distribution) in (Bernoulli, Categorical, Normal, OneHot):  # these hold nothing but arrays
        return distribution, distribution._like()
    leaves, treedef = partition(distribution)
    traced, like = jax.make_jaxpr(lambda key, leaves: treedef.fill(leaves).sample(key), return_shape=True)(
        get_key_type(), leaves
    )
    if not isinstance(like, jax.ShapeDtypeStruct):
        raise ArgumentError(
            f"A site draws one array, and {distribution._name} draws a {type(like).__name__}. "
            "Give each of its parts a site of its own."
        )
    like = jax.ShapeDtypeStruct(like.shape, like.dtype)
    hides_arrays = any(isinstance(constant, jax.core.Tracer) for constant in traced.consts)
    return _Converted(distribution, like, joint) if hides_arrays else distribution, like


class _Converted(Distribution):
    # By index and message, since a string cannot be a leaf. Pickles of earlier releases lack it.
    _boundary_terms: Mapping[tuple[int, str], BoundaryTerm] = MappingProxyType({})

    def __init__(self, source: Distribution, like: jax.ShapeDtypeStruct, joint: bool) -> None:
        self.reparameterised = source.reparameterised
        self._label, self._batch_shape = source._name, source.batch_shape
        self._shape, self._dtype = like.shape, like.dtype.name
        self._outcomes, self._refused, self._flags = source.outcomes, source._unscored(), source._faults()
        self._boundary_terms = {(i, text): term for i, (text, term) in enumerate(source._find_boundary_terms())}
        self._methods = {"sample": trace_closure(source.sample, get_key_type()).function}
        with contextlib.suppress(NotImplementedError):  # a flow without an inverse still serves Pathwise
            self._methods["log_prob"] = trace_closure(source._sampled_log_prob, like).function
        if joint:
            self._methods["joint"] = trace_closure(source.sample_and_log_prob, get_key_type()).function
        for statistic in ("mean", "mode"):
            with contextlib.suppress(NotImplementedError):
                self._methods[statistic] = trace_closure(functools.partial(getattr, source, statistic)).function

    def _call(self, method: str, *args: Any) -> jax.Array:
        return self._methods[method](*args) if method in self._methods else self._undefined(method)

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        if not (shape := arrays.as_shape(shape)):
            return self._call("sample", key)
        return jax.vmap(self.sample)(jax.random.split(key, math.prod(shape))).reshape(*shape, *self._shape)

    def log_prob(self, value: ArrayLike) -> jax.Array:
        value = jnp.asarray(value, self._dtype)
        if value.ndim > len(self._shape):
            return jax.vmap(self.log_prob)(value)
        return self._call("log_prob", jnp.broadcast_to(value, self._shape))

    def sample_and_log_prob(self, key: jax.Array) -> tuple[jax.Array, jax.Array]:
        return self._methods["joint"](key)

    @property
    def mean(self) -> jax.Array:
        return self._call("mean")

    @property
    def mode(self) -> jax.Array:
        return self._call("mode")

    @property
    def outcomes(self) -> jax.Array | None:
        return self._outcomes

    @property
    def batch_shape(self) -> tuple[int, ...]:
        return self._batch_shape

    def _like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self._shape, self._dtype)

    def _unscored(self) -> dict[str, list[jax.Array]]:
        return self._refused

    def _find_boundary_terms(self) -> list[tuple[str, BoundaryTerm]]:
        return [(message, term) for (_, message), term in self._boundary_terms.items()]

    def _faults(self) -> dict[str, jax.Array]:
        return self._flags

    @property
    def _name(self) -> str:
        return self._label

    def __repr__(self) -> str:
        return f"{self._name}(batch_shape={self.batch_shape})"
