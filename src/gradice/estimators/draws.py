"""What an estimator returns for a site, and the downstream costs that it receives."""

from dataclasses import dataclass
from typing import Any

import jax


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Draws:
    """What an estimator draws at one site, for one example.

    The engine differentiates Σ weights · box(scores) · cost(values). From a coupled estimator each array has a leading
    axis of k samples. From an independent one it has none.

    Attributes:
        values: The points at which the rest of the program runs, `([k,] *sample_shape)`. Derivatives flow through
            them unless they are stopped.
        weights: `(k,)`, and differentiable. `None`, which independent estimators must give, means 1/k each.
        scores: `([k])`. Only their derivatives count. `None` means no score.
        possible: Booleans `(k,)`. A sample marked `False` adds nothing, even if its cost is infinite or NaN.
        extras: Any pytree of arrays that `correction` or `fit` will need. It needs no leading axis.
        faults: Runtime checks: scalar booleans, keyed by the message for a failure. A failure makes the loss
            NaN, and is reported in `aux.faults`.
    """

    values: jax.Array
    weights: jax.Array | None = None
    scores: jax.Array | None = None
    possible: jax.Array | None = None
    extras: Any = None
    faults: dict[str, jax.Array] | None = None


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Downstream:
    """The costs that a site's samples led to, for one example. Derivatives of the loss do not flow through them.

    Attributes:
        value: For each sample, `([k])`, the sum of the costs that it reaches, averaged over all later sampling. In a
            scan it is the cost-to-go. Samples of weight zero have one too.
        others: For an independent estimator, a scalar like `value` that does not depend on this sample: the mean over
            the other samples of its plate, or the baseline that a cost such as `gd.iwae` supplies. `None` if there
            is neither, and for coupled estimators.
        slope: The gradient of `value` with respect to the sample, shaped like `Draws.values`. `None` unless the
            estimator sets `needs_slope`.
        advantage: The sample's advantage, where it takes more than this sample to find: a group, a batch or a record.
            In a replay, it and `value` are as they were recorded.
        members: For a baseline that sees a whole group, which of its rows are not masked out. `None` means all.
    """

    value: jax.Array
    others: jax.Array | None = None
    slope: jax.Array | None = None
    advantage: jax.Array | None = None
    members: jax.Array | None = None
