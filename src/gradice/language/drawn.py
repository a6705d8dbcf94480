"""`gd.Drawn`: a sample that was made outside the program."""

from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import is_float, widen
from gradice.core.checks import as_floats, as_real
from gradice.core.errors import ArgumentError
from gradice.core.text import format_type


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Drawn:
    """A sample that an inference server or an old log made, for `gd.sample(..., drawn=)`.

    A label is not a sample. To fit a model to data, use `gd.observe`.

    Attributes:
        value: The sample, for one example.
        log_prob: Its log-probability under whatever made it. `None` means that the site's own distribution did.
    """

    value: Any
    log_prob: Any = None


def make_drawn_operands(name: str, drawn: Any, like: Any) -> list[jax.Array]:
    """The value, with the type of `like`, and then the total log-probability if there is one."""
    if not isinstance(drawn, Drawn):
        raise ArgumentError(
            f"drawn= of site {name!r} must be gd.Drawn(value, log_prob), not {type(drawn).__name__}. "
            "If the value is a label and not a sample, use gd.observe."
        )
    value = as_real(drawn.value, f"The drawn value of site {name!r}")
    if value.shape != like.shape or (is_float(value) and not jnp.issubdtype(like.dtype, jnp.floating)):
        raise ArgumentError(
            f"Site {name!r} draws {format_type(like)}, but its drawn value is {format_type(value)}. Give one example's "
            "sample."
        )
    operands = [value.astype(like.dtype)]
    if drawn.log_prob is not None:
        log_prob = as_floats(drawn.log_prob, f"The drawn log_prob of site {name!r}")
        if log_prob.shape != like.shape[: log_prob.ndim]:
            raise ArgumentError(
                f"The drawn log_prob of site {name!r} has shape {log_prob.shape}, for a sample of shape {like.shape}. "
                "Give one number, or one for each variable of the sample."
            )
        operands.append(widen(log_prob).sum())
    return jax.lax.stop_gradient(operands)
