"""`gd.key`: randomness that is not a site."""

import jax

from gradice.core.tracing.location import in_program
from gradice.core.tracing.markers import make_fresh_key
from gradice.variables.objects.random import next_default_key


def key() -> jax.Array:
    """A fresh random key, of shape `()`, for each call, row and step.

    In a program it derives from the program's key, and outside one from the default `RandomState`.
    """
    return make_fresh_key() if in_program() else next_default_key()
