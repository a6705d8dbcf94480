"""The protocol that every estimator follows."""

from collections.abc import Callable
from typing import Any

import jax

from gradice.core.pytrees import Node
from gradice.distributions.base import Distribution
from gradice.estimators.draws import Downstream, Draws
from gradice.estimators.extensions import Counterfactual, Reparameterizing, Reweighting


class Estimator(Node, Reweighting, Counterfactual, Reparameterizing):
    """A way to sample at a site so that the loss has the correct derivatives. Subclass it to add your own.

    Every method sees one example. An *independent* estimator names a shared `plate`, and its methods see one sample:
    the engine repeats it `k` times. A *coupled* one leaves `plate` as `None`, and its methods see all its samples at
    once, on a plate of their own. An estimator is a pytree of its attributes.

    The attributes below are its *traits*. They are all that the engine assumes about it. Its bases are optional
    extensions, which are off by default.

    Attributes:
        unbiased: Whether the expected derivative is the true one.
        order: The highest derivative that is correct, or `None` for all. Requesting a higher one is an error.
        mixable: Whether it stays correct when rows are mixed by `gd.gather` or `gd.average`. That needs weights that
            are the same for every row, and a correction whose derivatives have mean zero.
        plate: The shared sample plate of an independent estimator.
        k: For an independent estimator, the size of its plate. 1 opens no plate, and `None` takes the size that
            other sites give it, or 4.
        enumerates: Whether it is coupled, and its samples are all the outcomes, in an order that the parameters do not
            change, each weighted by its probability. Only such a coupled estimator can be used in a `gd.scan`.
        draws_plainly: Whether `draw` is `distribution.sample(key)` and no more, so that `gd.sample_and_log_prob` may
            use the distribution's joint method. A subclass that defines `draw` and does not set it gets `False`.
        weighs_costs: Whether its scores multiply the costs that they reach. If not, `correction` is its whole gradient.
        needs_costs: Whether `correction`, `fit` and `observer` are to be called. A subclass that defines one of them
            and does not set it gets `True`.
        needs_slope: Whether to compute `Downstream.slope`, which costs a further pass over the program.
    """

    unbiased: bool = True
    order: int | None = 1
    mixable: bool = False
    plate: str | None = None
    k: int | None = 1
    enumerates: bool = False
    draws_plainly: bool = False
    weighs_costs: bool = True
    needs_costs: bool = False
    needs_slope: bool = False

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        hooks = ("correction", "fit", "observer")
        if "needs_costs" not in vars(cls) and any(getattr(cls, h) is not getattr(Estimator, h) for h in hooks):
            cls.needs_costs = True
        if "draws_plainly" not in vars(cls) and "draw" in vars(cls):
            cls.draws_plainly = False

    def supports(self, distribution: Distribution) -> bool:
        """Whether it applies to `distribution`. It may look at types and shapes, and not at values."""
        return True

    def draw(self, key: jax.Array, distribution: Distribution) -> Draws:
        """Draws from `distribution`."""
        raise NotImplementedError(f"{type(self).__name__} must define draw(key, distribution).")

    def correction(self, distribution: Distribution, draws: Draws, costs: Downstream) -> jax.Array | None:
        """A term for each sample, `([k])`, whose derivatives join the loss's, as a baseline's do; or `None`.

        The engine drops its value, and multiplies it by the sample's weight and by the factors of the site's ancestors.
        """
        return None

    def fit(self, distribution: Distribution, draws: Draws, costs: Downstream) -> jax.Array | None:
        """A scalar loss that trains a critic or a control variate, or `None`. It is reported in `aux.fits`.

        Its gradient must reach nothing but what it trains. With `needs_slope`, `costs` is here a differentiable
        function of `draws.values`.
        """
        return None

    @property
    def observer(self) -> Callable[[jax.Array], None] | None:
        """A function that gets the mean downstream cost after each estimate and may write variables, or `None`."""
        return None
