"""The probability that two booleans are both true, where the program shows that they are not independent.

In `susceptible & ~infected`, with `infected = susceptible & exposed`, the mean is a difference, and not a product.
"""

from collections.abc import Callable, Mapping

import jax

from gradice.engine.ir.axes import Slot
from gradice.engine.ir.steps import Alias, Op, Step

type Joint = Callable[[jax.Array, jax.Array], jax.Array]

_MAX_DEPTH = 8

# By a pair of values that the two booleans cannot have together.
_JOINTS: dict[tuple[bool, bool], Joint] = {
    (True, True): lambda a, b: 0 * a * b,
    (True, False): lambda a, b: a + 0 * b,
    (False, True): lambda a, b: b + 0 * a,
    (False, False): lambda a, b: a + b - 1,
}


def find_joint(producers: Mapping[Slot, Step], first: Slot, second: Slot) -> Joint | None:
    """The joint probability as a function of the two marginal ones, or `None` if they may be independent."""
    for (a, b), joint in _JOINTS.items():
        implied = _find_implied(producers, second, b)
        if any((slot, not value) in implied for slot, value in _find_implied(producers, first, a)):
            return joint
    return None


def _find_implied(producers: Mapping[Slot, Step], slot: Slot, value: bool, depth: int = 0) -> set[tuple[Slot, bool]]:
    """The values that other booleans must have if `slot` has `value`."""
    step, implied = producers.get(slot), {(slot, value)}
    if isinstance(step, Alias):
        return _find_implied(producers, step.inputs[step.outputs.index(slot)], value, depth)
    if isinstance(step, Op) and depth < _MAX_DEPTH and step.name in ("not", "and" if value else "or"):
        implied = implied.union(
            *(_find_implied(producers, x, value != (step.name == "not"), depth + 1) for x in step.inputs)
        )
    return implied
