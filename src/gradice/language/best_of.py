"""`gd.best_of`: the expected least cost of k tries."""

from dataclasses import dataclass

from jax.typing import ArrayLike

from gradice.core.arrays import widen
from gradice.core.checks import as_count, as_scalar
from gradice.core.tracing.markers import Marker, bind_marker
from gradice.language.names import check_name
from gradice.language.plates import check_plate


@dataclass(frozen=True, eq=False)
class BestOf(Marker):
    function = "best_of"
    name: str
    plate: str
    k: int


def best_of(name: str, cost: ArrayLike, plate: str, k: int) -> None:
    """Adds the cost E[the least of k rows' costs], as in pass@k (Walder and Karkhanis 2025).

    The estimate is the mean over all choices of k among the plate's n rows. If n > k, a site with `k=1` on the plate
    gets the estimate from the other rows as its baseline.

    Args:
        name: The cost's name.
        cost: A scalar for one try. For pass@k it is −1 for a success, and 0 otherwise.
        plate: The data plate of independent tries, as opened by `gd.plate("tries", 16)`.
        k: How many tries count, from 1 to n.
    """
    check_name(name, "best_of")
    check_plate(plate, "best_of")
    bind_marker(
        BestOf(name, plate, as_count(k, f"k of gd.best_of({name!r})")), [widen(as_scalar(cost, f"Cost {name!r}"))]
    )
