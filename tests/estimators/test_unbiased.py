"""Holds every unbiased estimator to an exact sum, in every position in a graph and to its declared order."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from gradice.methods.catalog import list_applicable_names
from tests.estimators.families import BERNOULLI, CATEGORICAL, NORMAL, ONE_HOT, compute_cost
from tests.statistics import assert_unbiased

POSITIONS = ("alone", "in a plate", "between sites", "mixed")
LOGITS = np.array([[-4.0, 1.0, -2.0], [0.0, 0.0, 0.0], [4.0, -0.5, 2.0]], np.float32)
EXTREME = np.array([[30.0, -30.0, 30.0]], np.float32)
DIRECTION = np.array([1.0, -0.7, 0.5], np.float32)
ROWS, ROW_WEIGHTS = np.array([1.0, -0.5], np.float32), np.array([0.5, 1.5], np.float32)


def evaluate_control(z):
    """An arbitrary control variate. Any is unbiased."""
    return 2 + jnp.tanh(0.5 * z.ravel()[0] - 0.3 * z.ravel()[1]) + 0.5 * jnp.tanh(z.ravel()[-1])


def compute_direct_cost(theta, x):
    return compute_cost(x) * (1 + 0.5 * jnp.sin(theta[0])) + x[1] * jnp.sin(theta[2])


def three_sites(theta, above, x, below):
    return compute_direct_cost(theta, x) * (1 + above) + 2 * below * (1 + x[0])


def program(thetas, family, estimator):
    """The four positions side by side. Each has parameters of its own, and in each they also enter the cost."""
    theta = thetas["alone"]
    gd.cost("alone/cost", compute_direct_cost(theta, family.sample("alone", theta, estimator(theta))))

    theta = thetas["in a plate"]
    with gd.plate("rows", ROWS, weights=ROW_WEIGHTS) as row:
        gd.cost("row/cost", row * compute_direct_cost(theta, family.sample("row", row * theta, estimator(row * theta))))

    theta = thetas["between sites"]
    above = gd.sample("above", gd.Bernoulli(logits=0.3 * theta[1]), gd.Score(k=2, plate="outer"))
    x = family.sample("between", theta * (1 - 0.5 * above), estimator(theta))
    below = gd.sample("below", gd.Bernoulli(logits=0.2 * theta[2] + x[0] - x[1]), gd.Score(k=2, plate="inner"))
    gd.cost("between/cost", three_sites(theta, above, x, below))

    if "mixed" in thetas:
        theta = thetas["mixed"]
        with gd.plate("batch", ROWS) as row:
            x = family.sample("mixed", row * theta, estimator(row * theta))
            gd.cost("mixed/cost", compute_direct_cost(theta, gd.average(x, "batch")))


def compute_objective(thetas, family):
    """What `program` means, as plain sums."""
    theta = thetas["alone"]
    total = family.expect(theta, functools.partial(compute_direct_cost, theta))

    theta = thetas["in a plate"]
    total += (ROW_WEIGHTS * ROWS) @ jax.vmap(
        lambda row: family.expect(row * theta, lambda x: compute_direct_cost(theta, x))
    )(ROWS)

    def given(above, theta=thetas["between sites"]):
        def rest(x):  # the cost is linear in the last site
            return three_sites(theta, above, x, jax.nn.sigmoid(0.2 * theta[2] + x[0] - x[1]))

        return jax.nn.sigmoid((2 * above - 1) * 0.3 * theta[1]) * family.expect(theta * (1 - 0.5 * above), rest)

    total += jax.vmap(given)(jnp.arange(2.0)).sum()

    theta = thetas["mixed"]
    mixed = family.expect(
        ROWS[0] * theta, lambda x: family.expect(ROWS[1] * theta, lambda y: compute_direct_cost(theta, (x + y) / 2))
    )
    return total + mixed, total


def compute_derivatives(f, theta, positions, order):
    """The value, the gradient and, past first order, the Hessian times a vector."""
    thetas = dict.fromkeys(positions, theta)
    if order == 1:
        return jax.value_and_grad(f)(thetas)
    first, (_, second) = jax.jvp(
        jax.value_and_grad(f), (thetas,), (dict.fromkeys(positions, DIRECTION.astype(theta.dtype)),)
    )
    return *first, second


@functools.cache
def compute_exact(family):
    def at(theta):
        unmixed = compute_objective(dict.fromkeys(POSITIONS, theta), family)[1]
        return unmixed, compute_derivatives(lambda thetas: compute_objective(thetas, family)[0], theta, POSITIONS, None)

    with jax.enable_x64():
        as_float64 = functools.partial(jnp.asarray, dtype=float)
        return jax.device_get(jax.jit(jax.vmap(lambda theta: at(as_float64(theta))))(LOGITS))


def check_unbiased(family, estimator, draws):
    order, mixable = (getattr(estimator(LOGITS[0]), name) for name in ("order", "mixable"))
    positions = POSITIONS if mixable else POSITIONS[:-1]
    loss = gd.expectation(lambda thetas: program(thetas, family, estimator), fit=False)

    def estimate(key):
        at = functools.partial(compute_derivatives, functools.partial(loss, key=key), positions=positions, order=order)
        value, *rest = jax.vmap(at)(np.vstack([LOGITS, EXTREME]))
        at_extreme = sum(0 * leaf[-1].sum() for leaf in jax.tree.leaves((value, rest)))  # NaN unless all is finite
        # The value is scaled down so that it is a derivative in which a 5% bias has to be detectable.
        return 0.01 * value[:-1], jax.tree.map(lambda leaf: leaf[:-1], rest), at_extreme

    unmixed, (value, *rest) = compute_exact(family)
    rest = [{position: derivative[position] for position in positions} for derivative in rest[:order]]
    assert_unbiased(estimate, (0.01 * (value if mixable else unmixed), rest, 0.0), draws=draws)


def make_constant_factory(kind, *args):
    return lambda theta: kind(*args)


def make_importance(family):
    # The proposal depends on the parameters, so that differentiating it would show.
    return lambda theta: gd.Importance(family.make(0.5 * theta), 3)


CASES = {
    "Pathwise-Normal": (NORMAL, make_constant_factory(gd.Pathwise, 2)),
    "Score-Bernoulli": (BERNOULLI, make_constant_factory(gd.Score, 3)),
    "Score-Categorical": (CATEGORICAL, make_constant_factory(gd.Score, 3)),
    "MuProp-Bernoulli": (BERNOULLI, make_constant_factory(gd.MuProp, 3)),
    "Enumerate-OneHot": (ONE_HOT, make_constant_factory(gd.Enumerate)),
    "Importance-Bernoulli": (BERNOULLI, make_importance(BERNOULLI)),
    "SumAndSample-Categorical": (CATEGORICAL, make_constant_factory(gd.SumAndSample, 3)),
    "Antithetic-Normal": (NORMAL, make_constant_factory(gd.Antithetic, 4)),
    "WithoutReplacement-Bernoulli": (BERNOULLI, make_constant_factory(gd.WithoutReplacement, 4)),
    "UnorderedSet-Bernoulli": (BERNOULLI, make_constant_factory(gd.UnorderedSet, 3)),
    "Flip-OneHot": (ONE_HOT, make_constant_factory(gd.Flip, 4)),
    "ARM-Bernoulli": (BERNOULLI, make_constant_factory(gd.ARM)),
    "DisARM-Bernoulli": (BERNOULLI, make_constant_factory(gd.DisARM)),
    "ARMS-Bernoulli": (BERNOULLI, make_constant_factory(gd.ARMS, 3)),
    "RELAX-Bernoulli": (BERNOULLI, make_constant_factory(gd.RELAX, evaluate_control)),
    "RELAX-OneHot": (ONE_HOT, make_constant_factory(gd.RELAX, evaluate_control)),
    "REBAR-Bernoulli": (BERNOULLI, make_constant_factory(gd.REBAR, 0.7, 0.8)),
    "REBAR-OneHot": (ONE_HOT, make_constant_factory(gd.REBAR, 0.7, 0.8)),
    "LAX-Normal": (NORMAL, make_constant_factory(gd.LAX, evaluate_control)),
    "MeasureValued-Bernoulli": (BERNOULLI, make_constant_factory(gd.MeasureValued)),
    "MeasureValued-Categorical": (CATEGORICAL, make_constant_factory(gd.MeasureValued)),
    "MeasureValued-Normal": (NORMAL, make_constant_factory(gd.MeasureValued)),
}


@pytest.mark.parametrize("case", CASES)
def test_matches_the_exact_sum(case):
    check_unbiased(*CASES[case], draws=5_000)


@pytest.mark.parametrize("case", [case for case in CASES if "ARM" in case or case[:3] in ("REL", "REB", "LAX", "Mea")])
def test_a_first_order_estimator_rejects_a_second_derivative(case):
    family, estimator = CASES[case]
    loss = gd.expectation(lambda theta: gd.cost("cost", compute_cost(family.sample("z", theta, estimator(theta)))))
    with pytest.raises(gd.EstimatorError, match=case.partition("-")[0]):
        jax.eval_shape(jax.hessian(lambda theta: loss(theta, key=jax.random.key(0))), LOGITS[0])


def test_no_unbiased_estimator_is_left_out():
    names = {name for family in (BERNOULLI, ONE_HOT, NORMAL) for name in list_applicable_names(family.make(LOGITS[0]))}
    assert {name for name in names if getattr(gd, name).unbiased} == {case.partition("-")[0] for case in CASES}
