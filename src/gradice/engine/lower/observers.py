"""Finds the variables that an estimator's observer is to write.

A helper under `gd.jit` or `jax.jit` runs on copies of its arguments' modules, and is traced only once. An observer that
was taken from such a copy would write to variables that nobody keeps. So a site's marker carries the values of its
estimator's variables as operands. Once calls are inlined, each is the slot of the program's own variable.
"""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from gradice.variables.objects.variable import Variable
from gradice.variables.staging.scopes import Scope


class _Redirect(Scope):
    def __init__(self, originals: Mapping[Variable, Variable]) -> None:
        super().__init__()
        self._originals = originals

    def resolve(self, variable: Any) -> Any:
        return self.parent.resolve(self._originals.get(variable, variable))


def redirect_observer(
    observer: Callable[[jax.Array], None], originals: Mapping[Variable, Variable]
) -> Callable[[jax.Array], None]:
    """`observer`, reading and writing the `originals` of its own variables."""

    def observe(cost: jax.Array) -> None:
        with _Redirect(originals):
            observer(cost)

    return observe
