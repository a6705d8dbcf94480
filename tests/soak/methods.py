"""The unbiased estimators of random programs, and the families that each is tested on."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp

import gradice as gd
from tests.soak.families import EXTERNAL, FAMILIES, PATHWISE

BINARY = ("Bernoulli", "Bernoulli vector")
RELAXABLE = (*BINARY, "OneHot")
FINITE = (*RELAXABLE, "Categorical")
ENUMERABLE = (*FINITE, "Subset", "Ranking")
SCORED = (*ENUMERABLE, "Argmax", "sign", "generate", "kl_penalty")


class Method(NamedTuple):
    """`create(site, critic)` returns an estimator, given the critic's value. `frequency` is a relative probability."""

    create: Callable
    families: tuple
    frequency: float = 1.0


def _define_method(estimator_type, families, frequency=1.0, **options):
    return Method(lambda site, critic: estimator_type(**options), families, frequency)


def _compute_control_variate(z):
    return 0.5 * jnp.tanh(z).sum()


def _create_moving_average_score(site, critic):
    average = gd.MovingAverage()
    average.mean.assign(jnp.full((), 0.4))
    return gd.Score(k=1, baseline=average)


def _create_importance(site, critic):
    return gd.Importance(FAMILIES[site.family].create_distribution(jnp.zeros(())), k=2)


METHODS = {
    "Score": _define_method(gd.Score, (*SCORED, *EXTERNAL), k=1),
    "shared samples": _define_method(gd.Score, SCORED, 2, k=3),
    "nested samples": _define_method(gd.Score, SCORED, k=2, plate="inner"),
    "no baseline": _define_method(gd.Score, SCORED, 0.3, k=3, baseline=None),
    "LeaveOneOut": Method(
        lambda site, _: gd.Score(k=1, baseline=gd.LeaveOneOut(site.baseline_plate)), (*SCORED, *EXTERNAL), 3
    ),
    "Learned": Method(
        lambda _, critic: gd.Score(k=1, baseline=gd.Learned(critic, weight=0)), (*SCORED, *EXTERNAL), 0.7
    ),
    "GAE": Method(lambda _, critic: gd.Score(k=3, baseline=gd.GAE(critic, lam=1, weight=0)), SCORED),
    "MovingAverage": Method(_create_moving_average_score, SCORED, 0.3),
    "PPO": _define_method(gd.PPO, SCORED, k=3),
    "Enumerate": _define_method(gd.Enumerate, (*ENUMERABLE, "binary Categorical", "generate", "kl_penalty"), 4),
    "Flip": _define_method(gd.Flip, (*FINITE, "Subset")),
    "Flip, shared samples": _define_method(gd.Flip, (*FINITE, "Subset"), k=3),
    "Flip, two flips": _define_method(gd.Flip, (*FINITE, "Subset"), 0.5, flips=2),
    "ARM": _define_method(gd.ARM, BINARY, 2),
    "ARMS": _define_method(gd.ARMS, BINARY, 2, k=3),
    "DisARM": _define_method(gd.DisARM, BINARY, 2),
    "UnorderedSet": _define_method(gd.UnorderedSet, ENUMERABLE[1:], 1.5, k=2),
    "WithoutReplacement": _define_method(gd.WithoutReplacement, ("Bernoulli vector", "Ranking"), 3, k=3),
    "SumAndSample": _define_method(gd.SumAndSample, ENUMERABLE[1:], 1.5, k=2),
    "MeasureValued": _define_method(gd.MeasureValued, (*FINITE, "sign"), 1.5),
    "Importance": Method(_create_importance, ENUMERABLE, 1.5),
    "Antithetic": _define_method(gd.Antithetic, ("sign",), 6),
    "REBAR": _define_method(gd.REBAR, RELAXABLE, 3),
    "RELAX": Method(lambda *_: gd.RELAX(_compute_control_variate), RELAXABLE),
    "LAX": Method(lambda *_: gd.LAX(_compute_control_variate), ("sign",), 3),
    "Pathwise": _define_method(gd.Pathwise, PATHWISE),
    "Pathwise, shared samples": _define_method(gd.Pathwise, PATHWISE, k=3),
    "DReG": _define_method(gd.DReG, ("density",), 6),
    "MuProp": _define_method(gd.MuProp, FINITE, 0),
    # The writer omits these two, which stand for what the default is bound to.
    "unnamed": _define_method(gd.Score, FINITE, 0),
    "unnamed, pathwise": _define_method(gd.Pathwise, PATHWISE, 0),
}
FLIP_METHODS = ("Flip", "Flip, shared samples", "Flip, two flips")


def create_estimator(site, critic=0.0):
    return METHODS[site.method].create(site, critic)
