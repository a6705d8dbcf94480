"""Sites of `Argmax`, under `Score` and `IMLE`, beside the rest of the language."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.stats import norm

import gradice as gd
from tests.helpers import KEY, make_gradient_fn, trace_loss, value_and_grad
from tests.statistics import assert_unbiased

SCORES = np.array([0.3, -0.2, 0.1], np.float32)


def select_best(scores):
    return jax.nn.one_hot(jnp.argmax(scores), len(scores))


def select_positive(scores):
    return (scores > 0).astype(float)


def test_score_is_unbiased_for_the_scores_and_the_scale_of_a_black_box():
    solver = gd.blackbox(lambda x: x > 0, jax.ShapeDtypeStruct((), bool), batched=True)

    def program(theta):  # a baseline would hide an error in the density's normalizer
        gd.cost("c", gd.sample("z", gd.Argmax(solver, theta[0], theta[1]), gd.Score(baseline=None)))

    density = norm.pdf(0.5 / 0.8) / 0.8
    assert_unbiased(
        make_gradient_fn(program, np.array([0.5, 0.8])), np.array([density, -density * 0.5 / 0.8]), draws=30_000
    )


def test_imle_has_the_mean_of_its_formula_whatever_the_weight_of_a_row():
    gradients, step = np.array([[0.2, -0.5, 0.0], [1.0, 0.3, -0.1]]), 2.0

    def program(scores):
        with gd.plate("rows", gradients, total=6) as gradient:
            shift = gradient[1]  # the solver closes over its row
            solver = gd.Argmax(lambda x: select_positive(x + shift), scores, 0.7)
            gd.cost("c", gradient @ gd.sample("z", solver, gd.IMLE(step, k=2)))

    centre = SCORES + gradients[:, 1:2]
    exact = 3 * (norm.cdf(centre / 0.7) - norm.cdf((centre - step * gradients) / 0.7)).sum(0) / step
    assert_unbiased(make_gradient_fn(program, SCORES), exact, draws=10_000)


def test_imle_uses_the_same_noise_on_both_sides():
    def program(scores):
        gd.cost("c", 1e-9 * gd.sample("z", gd.Argmax(select_positive, scores), gd.IMLE()).sum())

    assert not value_and_grad(program, np.zeros(100))[1].any()


def test_imle_passes_a_gradient_through_a_later_solver_and_works_in_a_scan_and_a_branch():
    solver = gd.blackbox(lambda x: 1.0 * (x > 0))

    def draw(name, score):
        return gd.sample(name, gd.Argmax(solver, score, 1e-3), gd.IMLE(4.0))

    def program(scores):
        gd.cost("chain", draw("second", 8 * draw("first", scores[0]) - 7))

        def step(_, taken):
            return None, gd.cond(taken, lambda: gd.cost("step", draw("each", scores[1])), lambda: None)

        gd.scan(step, None, np.array([True, False, True]))

    value, gradient = value_and_grad(program, np.array([1.0, 1.0]))
    assert value == 3
    np.testing.assert_allclose(gradient, [1 / 4, 2 / 4])


def test_a_black_box_is_not_called_in_a_branch_that_is_not_taken():
    seen = []
    solver = gd.blackbox(lambda x: seen.append(float(x)) or x)

    def program(xs):
        with gd.plate("rows", xs) as x:
            gd.cost("c", gd.cond(x > 0, lambda: gd.sample("z", gd.Argmax(solver, x, 1e-3), gd.Score(k=1)), lambda: 0.0))

    jax.block_until_ready(value_and_grad(program, np.array([-1.0, 2.0, -3.0])))
    np.testing.assert_allclose(seen, [2.0], atol=0.01)


def test_a_replay_is_unbiased_at_other_scores_and_does_not_solve_again():
    calls = []
    solver = gd.blackbox(lambda x: calls.append(len(x)) or x[:, 0] > x[:, 1], bool, batched=True)

    def program(score):
        gd.cost("c", gd.sample("z", gd.Argmax(solver, jnp.array([score, 0, -np.inf])), gd.Score(k=2)))

    def estimate(key):
        return jax.value_and_grad(gd.replay(program))(0.3, record=gd.record(program)(0.0, key=key))

    gap = 0.3 / np.sqrt(2)
    assert_unbiased(estimate, (norm.cdf(gap), norm.pdf(gap) / np.sqrt(2)), draws=20_000)
    assert sum(calls) == 2 * 20_000


def test_run_and_trace_use_solutions():
    def program(scores):
        z = gd.sample("z", gd.Argmax(lambda x: jnp.argsort(-x)[:2], scores, 100.0))
        gd.cost("c", z[0])
        return z

    np.testing.assert_array_equal(gd.run(program, greedy=True)(SCORES, key=KEY), [0, 2])
    np.testing.assert_array_equal(gd.run(program, values={"z": np.array([1, 2])})(SCORES, key=KEY), [1, 2])
    node = gd.trace(program)(SCORES, key=KEY)["z"]
    assert np.shape(node.value) == (4, 2) and np.shape(node.grad["scores"]) == (3,)


def test_the_distribution_alone():
    q = gd.Argmax(select_best, np.array([0.0, -np.inf, 0.5]))
    z = jax.jit(lambda q: q.sample(KEY, (50, 2)))(q)
    assert z.shape == (50, 2, 3) and z[..., 0].any() and not z[..., 1].any()
    assert q.event_shape == (3,) and q.mode.tolist() == [0, 0, 1]


def test_scores_of_nan_fail_a_runtime_check():
    def program(scores):
        gd.cost("c", gd.sample("z", gd.Argmax(select_best, scores), gd.IMLE())[0])

    (loss, aux), _ = value_and_grad(program, np.array([0, np.nan]), has_aux=True)
    assert np.isnan(loss) and aux.faults["Site 'z': its scores or its scale hold NaN."]


def marginalized_program(x):
    with gd.marginalize("m"):
        return gd.sample("z", gd.Argmax(select_best, x))


@pytest.mark.parametrize(
    ("draw", "message"),
    [
        (
            lambda x: gd.sample("z", gd.Argmax(lambda s: select_best(s + x), SCORES)),
            "the solver of site 'z' closes over",
        ),
        (lambda x: gd.sample("z", gd.Argmax(lambda s: select_best(s + x), SCORES), gd.IMLE()), "closes over"),
        (lambda x: gd.sample("z", gd.Argmax(jnp.argsort, x), gd.IMLE()), "returns floats in the shape"),
        (
            lambda x: gd.sample("z", gd.Argmax(select_best, x), gd.IMLE()) > 0.5,
            "only through a discontinuous operation",
        ),
        (lambda x: gd.sample("z", gd.Argmax(lambda s: (s, s), x)), "must return one array"),
        (lambda x: gd.sample("z", gd.Argmax(lambda s: gd.sample("y", gd.Normal(s)), x)), "plain function"),
        (lambda x: gd.sample_and_log_prob("z", gd.Argmax(select_best, x))[0], "no log_prob"),
        (lambda x: gd.observe("z", gd.Argmax(select_best, x), np.eye(3)[0]), "no log_prob"),
        (lambda x: gd.sample("z", gd.Argmax(select_best, x), drawn=gd.Drawn(np.eye(3)[0])), "no log_prob"),
        (marginalized_program, "Argmax does not list its outcomes"),
        (lambda x: gd.Argmax(x, select_best), "must be a function"),
        (lambda x: gd.Argmax(select_best, x, 0.0), "scale must be positive"),
        (lambda x: gd.Argmax(select_best, x, np.ones((2, 3))), "larger than its scores"),
        (lambda x: gd.IMLE(step=0), "step must be positive"),
    ],
)
def test_unsupported_uses_are_rejected(draw, message):
    with pytest.raises(gd.GradiceError, match=message):
        trace_loss(lambda x: gd.cost("c", draw(x)[0]), SCORES, derive=jax.grad)
