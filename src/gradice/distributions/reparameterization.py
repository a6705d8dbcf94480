"""Whether a sample really is a differentiable function of its distribution's parameters.

A distribution may claim so wrongly. NumPyro's `has_rsample`, for one, is true of any subclass that declares nothing.
"""

import jax

from gradice.core.arrays import is_float
from gradice.core.errors import EstimatorError
from gradice.core.primitives.derivatives import limit_order
from gradice.core.pytrees import partition
from gradice.core.tracing import jaxprs
from gradice.core.tracing.markers import get_key_type
from gradice.distributions.base import Distribution
from gradice.distributions.normal import Normal


def find_differentiable_parameters(distribution: Distribution) -> dict[int, bool]:
    """For each float array that the sample depends on, by its index, whether a derivative passes from it.

    The answer is JAX's own: none passes if the sample reads the array while the sample's tangent does not read the
    array's. It is empty if the sampler has no derivative rule, since JAX then raises an error of its own.
    """
    leaves, treedef = partition(distribution)
    floats = {index: leaf for index, leaf in enumerate(leaves) if is_float(leaf)}

    def sample_with_tangent(
        floats: dict[int, jax.Array], tangents: dict[int, jax.Array], key: jax.Array
    ) -> list[jax.Array]:
        def sample(floats: dict[int, jax.Array]) -> jax.Array:
            return treedef.fill(floats.get(index, leaf) for index, leaf in enumerate(leaves)).sample(key)

        return list(jax.jvp(sample, (floats,), (tangents,)))

    try:
        jaxpr = jax.make_jaxpr(sample_with_tangent)(floats, floats, get_key_type()).jaxpr
    except (TypeError, ValueError, NotImplementedError, EstimatorError):
        return {}
    read, passes = jaxprs.find_used_inputs(jaxpr, 0), jaxprs.find_used_inputs(jaxpr, 1)[len(floats) :]
    return {index: passes[i] for i, index in enumerate(floats) if read[i]}


def is_piecewise_constant(distribution: Distribution) -> bool:
    """Whether the sample depends on the parameters, and yet no derivative passes from any of them."""
    differentiable = find_differentiable_parameters(distribution)
    return bool(differentiable) and not any(differentiable.values())


def guard_discontinuous_parameters(distribution: Distribution) -> Distribution:
    """`distribution`, guarded to reject a derivative by any parameter in which its sample is piecewise constant."""
    if type(distribution) is Normal:
        return distribution
    message = (
        f"A parameter of {distribution._name} changes its samples, but no derivative reaches them from it, so it is "
        "not reparameterised. Use gd.Score at that site, or jax.lax.stop_gradient on the parameter."
    )
    leaves, treedef = partition(distribution)
    differentiable = find_differentiable_parameters(distribution)
    return treedef.fill(x if differentiable.get(i, True) else limit_order(x, 0, message) for i, x in enumerate(leaves))
