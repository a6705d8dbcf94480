"""Data plates, and the statements that mix their rows."""

import contextlib
import numbers
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradice.core.arrays import is_float, widen
from gradice.core.checks import as_real, as_scalar, as_setting, check_positive
from gradice.core.errors import PlateError
from gradice.core.pytrees import Treedef, partition
from gradice.core.tracing.location import enter_plate, get_location, in_program
from gradice.core.tracing.markers import Marker, bind_marker
from gradice.core.transfer import check_integer_range
from gradice.language.names import check_name
from gradice.variables.staging.capture import watch_writes


class StalePlateError(PlateError):
    """`gather` did not know its plate's size. A cached trace may have hidden it, so one fresh trace is worth trying."""


@dataclass(frozen=True, eq=False)
class OpenPlate(Marker):
    """Its operands are the arrays that `given` names, from "total", "weights" and "mask", and then the data's."""

    function = "plate"
    name: str
    size: int
    total: float
    given: tuple[str, ...]
    row: Treedef


@dataclass(frozen=True, eq=False)
class ClosePlate(Marker):
    function = "plate"


@dataclass(frozen=True, eq=False)
class Gather(Marker):
    function = "gather"
    name: str


@dataclass(frozen=True, eq=False)
class Average(Marker):
    """Over the plate `name`, or over all open ones."""

    function = "average"
    name: str | None


@dataclass(frozen=True, eq=False)
class Reduce(Marker):
    """Combines what the rows of the innermost plate wrote to a variable."""

    function = "plate"
    variable: str
    reduce: Callable[[jax.Array], jax.Array]


@dataclass(frozen=True, eq=False)
class Bound(Marker):
    function = "iwae"
    name: str
    plate: str


@contextlib.contextmanager
def plate(
    name: str,
    data: Any,
    *,
    total: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    mask: ArrayLike | None = None,
) -> Iterator[Any]:
    """A block that is written for one row of `data`, and runs for all of them.

    Each cost in the block is summed over the rows with their weights, which are 1/n by default. Sites and keys are
    independent from row to row. Opening a name again continues the same rows.

    Args:
        name: The plate's name.
        data: A pytree of arrays `(n, ...)`, or the int n.
        total: Makes the weights total/n, for a subsample of a sum over `total` rows.
        weights: Explicit weights, `(n,)`.
        mask: Booleans `(n,)`. Rows marked `False` add nothing, even if they hold NaN, and do not count in n.

    Yields:
        One row of `data`, or the row's index if `data` is an int.
    """
    check_name(name, "plate")
    columns, treedef = _flatten_data(name, data)
    size = len(columns[0])
    given, static_total = _make_weight_operands(name, size, total, weights, mask)
    like = [jax.ShapeDtypeStruct(column.shape[1:], column.dtype) for column in columns]
    row = bind_marker(OpenPlate(name, size, static_total, tuple(given), treedef), [*given.values(), *columns], like)
    try:
        with enter_plate(name, size), watch_writes() as before:
            yield treedef.fill(row)
        for variable, old in before.items():
            new = variable.value
            combined = (
                old
                if variable.reduce is None
                else bind_marker(Reduce(repr(variable), variable.reduce), [new], [new])[0]
            )
            variable.assign(combined, check=False)
    finally:
        bind_marker(ClosePlate())


def get_open_plates() -> tuple[str, ...]:
    """The names of the data plates open around the caller, outermost first."""
    return get_location().plates


def gather[T](value: T, plate: str) -> T:
    """All rows of `value`, as a leading axis: shape `(n, *shape)` for each array. Masked rows are zeros.

    This *mixes* the data plate named `plate`. It works inside the plate's block or after it.
    """
    check_plate(plate, "gather")
    size = get_location().sizes.get(plate)
    if size is None and in_program():
        raise StalePlateError(describe_unknown_plate(plate, list(get_location().sizes)))

    def mark_leaf(leaf: Any) -> jax.Array:
        array = jnp.asarray(leaf)
        like = jax.ShapeDtypeStruct((size or 0, *array.shape), array.dtype)
        return bind_marker(Gather(plate), [array], [like])[0]

    return jax.tree.map(mark_leaf, value)


def average[T](value: T, plate: str | None) -> T:
    """The mean of `value` over the rows of a data plate, by their weights. Each array keeps its shape.

    This *mixes* the plate, as batch normalization does. It works inside the plate's block or after it.

    Args:
        value: An array or a pytree.
        plate: The plate's name, or `None` for all the data plates that are open.
    """
    if plate is not None:
        check_plate(plate, "average")

    def mark_leaf(leaf: Any) -> jax.Array:
        array = as_real(leaf, "The value of gd.average")
        array = array if is_float(array) else array.astype(float)
        return bind_marker(Average(plate), [array], [array])[0]

    return jax.tree.map(mark_leaf, value)


def iwae(name: str, log_weight: ArrayLike, plate: str) -> None:
    """Adds the cost −log mean exp(log_weight), the negative importance-weighted bound (Burda et al. 2016).

    `Score(k=1)` sites on the plate get the baseline of VIMCO (Mnih and Rezende 2016).

    Args:
        name: The cost's name.
        log_weight: log p(x, z) − log q(z | x), a scalar for one particle.
        plate: The data plate of particles, as opened by `gd.plate("particles", 16)`.
    """
    check_name(name, "iwae")
    check_plate(plate, "iwae")
    bind_marker(Bound(name, plate), [widen(as_scalar(log_weight, f"The log-weight of {name!r}"))])


def describe_unknown_plate(name: str, known: list[str]) -> str:
    return (
        f"{name!r} is not one of the data plates opened so far, which are {known}. A sample plate cannot be mixed, "
        "since the estimator would then change the objective: particles that belong to the objective are a data "
        'plate, as in gd.plate("particles", 16).'
    )


def check_plate(plate: Any, function: str) -> None:
    if not isinstance(plate, str):
        raise PlateError(f"The last argument of gd.{function} is a data plate's name, not {type(plate).__name__}.")


def _flatten_data(name: str, data: Any) -> tuple[list[jax.Array], Treedef]:
    if isinstance(data, numbers.Integral) and not isinstance(data, bool):
        data = np.arange(max(int(data), 0))
    if data is None:
        raise PlateError(f"Plate {name!r} got None for its data. Give it arrays with a leading axis, or an int.")
    paths, treedef = jax.tree.flatten_with_path(data)
    for path, leaf in paths:
        if not getattr(leaf, "shape", ()):
            raise PlateError(
                f"Plate {name!r} needs a Python int, or arrays with a leading axis of rows, but "
                f"data{jax.tree_util.keystr(path)} is a scalar or no array. Turn a list into one with jnp.asarray."
            )
        if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "OSUM":
            raise PlateError(
                f"Plate {name!r} needs arrays of numbers, but data{jax.tree_util.keystr(path)} holds {leaf.dtype}. "
                "Encode it as integers, or leave it out."
            )
        check_integer_range(leaf, f"The data of plate {name!r}")
    lengths = {f"data{jax.tree_util.keystr(path)}": leaf.shape[0] for path, leaf in paths}
    if len(set(lengths.values())) > 1:
        raise PlateError(f"The arrays of plate {name!r} must share their leading axis, but have lengths {lengths}.")
    if not any(lengths.values()):
        raise PlateError(f"Plate {name!r} has no rows. Give it at least one; `mask=` can leave rows out.")
    return partition(jax.tree.unflatten(treedef, [jnp.asarray(leaf) for _, leaf in paths]))


def _make_weight_operands(
    name: str, size: int, total: Any, weights: Any, mask: Any
) -> tuple[dict[str, jax.Array], float]:
    """The arrays that set the rows' weights, and the total if it is a plain number."""
    if total is not None and weights is not None:
        raise PlateError(f"Plate {name!r} has both `total` and `weights`. Give one: `weights` are used as they are.")
    given = {}
    if total is not None:
        what = f"The total of plate {name!r}"
        check_positive(total, what, PlateError)
        if not isinstance(total, numbers.Real):  # a traced count of rows may be zero
            given["total"], total = as_setting(total, what, "positive", lambda n: n >= 0), None
    for role, value in (("weights", weights), ("mask", mask)):
        if value is not None:
            given[role] = as_real(value, f"The {role} of plate {name!r}")
            if given[role].shape != (size,):
                raise PlateError(f"Plate {name!r} has {size} rows, but {role} of shape {given[role].shape}.")
    if "mask" in given and jnp.issubdtype(given["mask"].dtype, jnp.floating):
        raise PlateError(f"The mask of plate {name!r} must be boolean. Write `mask > 0`, or pass floats as `weights`.")
    return given, 1.0 if total is None else float(total)
