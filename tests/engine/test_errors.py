"""Correct, or loud: each mistake gets an error that names its cause."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from tests.helpers import KEY, sample_bernoulli, trace_loss
from tests.statistics import assert_unbiased


def sample_normal(t, estimator=None):
    return gd.sample("z", gd.Normal(t, 1.0), estimator)


def in_plate(*args, body=lambda x: gd.cost("c", 1.0), **kwargs):
    with gd.plate(*args, **kwargs) as x:
        body(x)


def in_scan(body, init=0.0, **kwargs):
    return gd.scan(lambda c, _: (body(c), None), init, length=3, **kwargs)


@pytest.mark.parametrize("expose", [bool, float, int, np.asarray, range])
def test_concretizing_a_sample_in_python(expose):
    with pytest.raises(gd.ExposeError, match=r"gd.cond or jnp.where.*gd.blackbox"):
        trace_loss(lambda t: expose(gd.sample("z", gd.Categorical(logits=t))), jnp.zeros(3))


MISTAKES = {
    "vmap": (lambda t: jax.vmap(lambda x: sample_bernoulli("z", x))(jnp.ones(2)), gd.PlateError, "gd.plate"),
    "vmap, unbatched": (lambda t: jax.vmap(lambda x: sample_bernoulli("z", t))(jnp.ones(2)), gd.PlateError, "gd.plate"),
    "vmap of jit": (
        lambda t: jax.vmap(jax.jit(lambda x: x + sample_bernoulli("z", 0.0)))(jnp.ones(2)),
        gd.PlateError,
        "gd.plate",
    ),
    "while": (
        lambda t: jax.lax.while_loop(lambda z: z < 1, lambda z: sample_bernoulli("z", z), t),
        gd.ArgumentError,
        "max_steps",
    ),
    "grad": (lambda t: jax.grad(lambda t: sample_bernoulli("z", t))(t), gd.GradiceError, "gd.expectation"),
    "two sites": (lambda t: (sample_bernoulli("x", t), sample_bernoulli("x", t)), gd.GradiceError, "'x' is used twice"),
    "site and cost": (lambda t: gd.cost("x", sample_bernoulli("x", t)), gd.GradiceError, "'x' is used twice"),
    "plate and site": (
        lambda t: in_plate("x", 2, body=lambda _: sample_bernoulli("x", t)),
        gd.PlateError,
        "'x' is used twice",
    ),
    "vector cost": (lambda t: gd.cost("c", jnp.ones(3)), gd.GradiceError, r"'c' must be a scalar.*\(3,\)"),
    "vector weight": (lambda t: gd.cost("c", t, weight=jnp.ones(3)), gd.GradiceError, "weight of cost 'c'"),
    "cost of None": (lambda t: gd.cost("c", None), gd.GradiceError, "'c' must be an array of real numbers"),
    "no cost": (lambda t: gd.metric("m", t), gd.GradiceError, "has no cost"),
    "swapped cost": (lambda t: gd.cost(t, "c"), gd.GradiceError, "first argument of gd.cost"),
    "swapped sample": (lambda t: gd.sample(gd.Normal(t, 1.0), "z"), gd.GradiceError, "first argument of gd.sample"),
    "estimator class": (lambda t: sample_bernoulli("z", t, gd.Score), gd.GradiceError, r"Call it: Score\("),
    "unsupported": (
        lambda t: sample_bernoulli("z", t, gd.Pathwise()),
        gd.EstimatorError,
        "'z'.*Bernoulli.*Score.*DisARM",
    ),
    "relaxed index": (
        lambda t: gd.sample("z", gd.Categorical(logits=jnp.zeros(3)), gd.GumbelSoftmax()),
        gd.EstimatorError,
        "does support gd.OneHot",
    ),
    "two sizes": (
        lambda t: (sample_bernoulli("a", t, gd.Score(2)), sample_bernoulli("b", t, gd.Score(3))),
        gd.PlateError,
        "'a'.*'b'",
    ),
    "mixed samples": (
        lambda t: gd.average(sample_bernoulli("z", t), "samples"),
        gd.PlateError,
        "sample plate cannot be mixed",
    ),
    "unknown plate": (lambda t: gd.gather(t, "rows"), gd.PlateError, "'rows' is not one of"),
    "empty plate": (lambda t: in_plate("p", jnp.ones((0, 2))), gd.PlateError, "'p' has no rows"),
    "zero plate": (lambda t: in_plate("p", 0), gd.PlateError, "'p' has no rows"),
    "list plate": (lambda t: in_plate("p", [1.0, 2.0]), gd.PlateError, "jnp.asarray"),
    "text plate": (lambda t: in_plate("p", np.array(["a"])), gd.PlateError, "arrays of numbers"),
    "empty name": (lambda t: gd.cost("", t), gd.ArgumentError, "an empty one"),
    "ragged plate": (lambda t: in_plate("p", (jnp.ones(2), jnp.ones(3))), gd.PlateError, "share their leading axis"),
    "short mask": (lambda t: in_plate("p", 3, mask=[True]), gd.PlateError, "3 rows, but mask"),
    "float mask": (lambda t: in_plate("p", 2, mask=[0.5, 1.0]), gd.PlateError, "must be boolean"),
    "negative total": (lambda t: in_plate("p", 2, total=-1), gd.PlateError, "must be positive"),
    "total and weights": (lambda t: in_plate("p", 1, total=2, weights=[1]), gd.PlateError, "both"),
    "resized": (lambda t: (in_plate("p", 2), in_plate("p", 3)), gd.PlateError, "reopened with 3"),
    "inside itself": (lambda t: in_plate("p", 2, body=lambda _: in_plate("p", 2)), gd.PlateError, "inside itself"),
    "coupled in scan": (
        lambda t: in_scan(lambda c: sample_bernoulli("z", t, gd.DisARM())),
        gd.EstimatorError,
        "gd.scope",
    ),
    "bad discount": (lambda t: in_scan(lambda c: sample_bernoulli("z", t), discount=-1), gd.GradiceError, "discount"),
}


@pytest.mark.parametrize(("program", "error", "message"), MISTAKES.values(), ids=MISTAKES)
def test_a_mistake_in_a_program(program, error, message):
    with pytest.raises(error, match=message):
        trace_loss(program, 0.0)


def repeated_name(t):
    gd.cost("c", t)
    gd.cost("c", t)  # source of the error


def too_many_samples(t):
    a, b = (gd.sample(name, gd.Categorical(logits=t * jnp.ones(400)), gd.Enumerate()) for name in "ab")
    product = jnp.where(a > 0, b, 0)  # source of the error
    gd.cost("c", product)


def mixed_enumeration(t):
    with gd.plate("p", jnp.ones(2)) as x:
        z = sample_bernoulli("z", t * x, gd.Enumerate())
    rows = gd.gather(z, "p")  # source of the error
    gd.cost("c", rows.sum())


def blocks_that_disagree(t):
    with gd.plate("p", jnp.ones(2), total=4) as x:
        pass
    with gd.plate("p", 2):
        gd.cost("c", t * x)  # source of the error


def discontinuity_in_a_cached_trace(t):
    smooth = jnp.round(t)
    stepped = jnp.round(sample_normal(t, gd.Pathwise()))  # source of the error
    gd.cost("c", smooth + stepped)


class WrongShape(gd.Score):
    def correction(self, dist, draws, costs):
        return jnp.zeros(7)


def malformed_estimator(t):
    z = gd.sample("z", gd.Bernoulli(logits=t), WrongShape())  # source of the error
    gd.cost("c", z)


@pytest.mark.parametrize(
    "program",
    [
        repeated_name,
        too_many_samples,
        mixed_enumeration,
        blocks_that_disagree,
        discontinuity_in_a_cached_trace,
        malformed_estimator,
    ],
)
def test_an_error_found_after_tracing_gives_the_users_line(program):
    lines, first = inspect.getsourcelines(program)
    line = first + next(i for i, text in enumerate(lines) if text.endswith("# source of the error\n"))
    with pytest.raises(gd.GradiceError, match=rf"test_errors.py:{line}\b"):
        trace_loss(program, 0.0, derive=jax.grad)


def test_an_error_found_after_tracing_names_the_statement():
    with pytest.raises(gd.GradiceError, match=r"In gd.cost\('c'\) at .*test_errors.py:\d+"):
        trace_loss(repeated_name, 0.0)


def test_a_statement_outside_a_program_even_on_a_cache_hit():
    layer = jax.jit(lambda t: gd.cost("c", t))
    with pytest.raises(gd.GradiceError, match=r"gd.cost\('c'\) was called outside a program"):
        layer(0.0)
    trace_loss(layer, 0.0)
    with pytest.raises(gd.GradiceError, match="outside a program"):
        layer(0.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda p: gd.expectation(p, estimators={"y": gd.Score()})(0.0, key=KEY), r"'y'.*The sites are 'z'"),
        (lambda p: gd.expectation(p, estimators=[gd.Score()]), "one estimator, or a dict"),
        (lambda p: gd.expectation(p, estimators={"z": "score"}), "must be a gd.Estimator"),
        (lambda p: gd.expectation(p, max_samples=0), "max_samples"),
        (lambda p: gd.expectation(None), "is a function"),
        (lambda p: gd.expectation(p)(0.0, key=0), "jax.random.key"),
        (lambda p: gd.expectation(p)(0.0, key=gd.RandomState(0)), "jax.random.key"),
        (lambda p: gd.expectation(p)(0.0, key=np.zeros(3, np.uint32)), "jax.random.key"),
        (lambda p: gd.run(p, values={"z": None})(0.0, key=KEY), "real numbers"),
        (lambda p: gd.run(p, values={"y": 1.0})(0.0, key=KEY), r"'y'.*The sites are 'z'"),
        (lambda p: gd.run(p, values={"z": jnp.ones(2)})(0.0, key=KEY), r"shape \(2,\)"),
    ],
)
def test_a_mistake_around_a_program(call, message):
    with pytest.raises(gd.GradiceError, match=message):
        call(lambda t: gd.cost("c", sample_bernoulli("z", t)))


JUMPS = {
    "comparison": lambda z: z > 0,
    "rounding": jnp.round,
    "heaviside": lambda z: jnp.heaviside(z, 0.5),
    "imputed": lambda z: jnp.where(jnp.isnan(jnp.nan), 1.0 * (z > 0), 0.0),
    "int cast": lambda z: z.astype(int),
    "argmax": lambda z: jnp.argmax(jnp.stack([z, -z])),
    "jitted": jax.jit(lambda z: jnp.where(z > 0, 1.0, 0.0)),
    "in a branch": lambda z: jax.lax.cond(z > 0, lambda: 1.0, lambda: 0.0),
    "in a plain loop": lambda z: jax.lax.fori_loop(0, 2, lambda _, total: total + jnp.floor(z), 0.0),
    "into a later site": lambda z: sample_bernoulli("y", jnp.sign(z)),
    "beside a stopped route": lambda z: jax.lax.stop_gradient(z) + (z > 0),
}


@pytest.mark.parametrize("jump", JUMPS.values(), ids=JUMPS)
def test_a_pathwise_site_with_only_a_discontinuous_path(jump):
    def program(t):
        gd.cost("c", jump(sample_normal(t, gd.Pathwise())))

    with pytest.raises(
        gd.EstimatorError, match=r"depends on site 'z' (only )?through a discontinuous operation.*Use Score"
    ):
        trace_loss(program, 0.0, derive=jax.grad)
    assert trace_loss(program, 0.0).out_avals[0].shape == ()
    assert trace_loss(program, 0.0, derive=jax.grad, estimators={"z": gd.Score()}).out_avals[0].shape == ()


@pytest.mark.parametrize(
    "jump",
    [
        lambda t: t + sample_normal(0.0, gd.Pathwise()) > 0,
        lambda t: sample_bernoulli("z", t, gd.GumbelSoftmax(0.5)) > 0.5,
        lambda t: sample_bernoulli("z", t, gd.StraightThrough()).astype(int),
    ],
)
def test_discontinuities_below_noise_and_relaxations(jump):
    with pytest.raises(gd.EstimatorError, match="discontinuous operation"):
        trace_loss(lambda t: gd.cost("c", jump(t)), 0.0, derive=jax.grad)


@pytest.mark.parametrize(
    ("harmless", "value", "gradient"),
    [
        (lambda t: jnp.where((z := sample_normal(t)) > 0, z, 0), 1 / np.sqrt(2 * np.pi), 0.5),
        (lambda t: jax.lax.stop_gradient(sample_normal(t)) > 0, 0.5, 0.0),
        (lambda t: jax.lax.stop_gradient(jnp.round(sample_normal(t))), 0.0, 0.0),
        (lambda t: t * (sample_normal(0.0) > 0), 0.0, 0.5),
        (lambda t: sample_bernoulli("y", sample_normal(t)) > 0, 0.5, 0.206621),  # E[sigmoid'(z)], by quadrature
        (lambda t: (gd.metric("m", sample_normal(t) > 0), t)[1], 0.0, 1.0),
    ],
)
def test_a_discontinuity_that_hides_no_derivative_is_allowed(harmless, value, gradient):
    estimate = jax.value_and_grad(gd.expectation(lambda t: gd.cost("c", harmless(t))))
    assert_unbiased(lambda key: estimate(0.0, key=key), (value, gradient))


@pytest.mark.parametrize(
    "second",
    [
        jax.hessian,
        lambda f: jax.grad(jax.grad(f)),
        lambda f: jax.jacfwd(jax.jit(jax.jacfwd(f))),
        lambda f: jax.grad(lambda t: jax.lax.scan(lambda t, _: (t - jax.grad(f)(t), None), t, length=2)[0]),
        lambda f: jax.hessian(lambda t: jax.lax.scan(lambda t, _: (f(t), None), t, length=2)[0]),
    ],
)
def test_a_second_derivative_through_a_first_order_estimator(second):
    with pytest.raises(gd.EstimatorError, match=r"'z' uses DisARM.*order 1"):
        trace_loss(lambda t: gd.cost("c", sample_bernoulli("z", t, gd.DisARM())), jnp.float32(0), derive=second)


def test_changing_an_argument_in_place():
    def program(state):
        state["count"] += 1.0
        gd.cost("c", 0.0)

    state = {"count": 0.0}
    with pytest.raises(gd.StateError, match=r"args\[0\]\['count'\]"):
        gd.expectation(program)(state, key=KEY)
    assert state == {"count": 0.0}


@pytest.mark.parametrize(
    ("draws", "plate", "message"),
    [
        (lambda x: x, None, "must return gd.Draws"),
        (lambda x: gd.Draws(x), None, "no leading axis"),
        (lambda x: gd.Draws(x[None]), "samples", r"float32\[1\], where float32\[\]"),
        (lambda x: gd.Draws(x, weights=x), "samples", "only a coupled"),
        (lambda x: gd.Draws(x[None], scores=x), None, "scores of shape"),
    ],
)
def test_an_estimator_that_breaks_the_protocol(draws, plate, message):
    broken = type("Broken", (gd.Estimator,), {"plate": plate, "draw": lambda _, key, d: draws(d.sample(key))})
    with pytest.raises(gd.EstimatorError, match=message):
        trace_loss(lambda t: sample_bernoulli("z", t, broken()), 0.0)


def test_a_black_box_that_fills_a_gap_still_rejects_derivatives():
    def program(t, x):
        gd.cost("c", jnp.where(jnp.isnan(x), gd.blackbox(np.square)(t), x))

    with pytest.raises(gd.EstimatorError, match="A derivative reached"):
        trace_loss(program, 3.0, np.nan, derive=jax.grad)
