import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpyro.distributions import Uniform
from scipy.stats import norm

import gradice as gd

KEY = jax.random.key(0)
LOGITS = jnp.array([0.3, -1.0])


def bernoulli_program(logits, target=0.2):
    z = gd.sample("z", gd.Bernoulli(logits=logits))
    gd.cost("cost", (z.sum() - target) ** 2)


def compute_expected(logits, target=0.2):
    p = jax.nn.sigmoid(logits)
    return (p * (1 - p)).sum() + (p.sum() - target) ** 2


class Inflated(gd.Score):
    """The score gradient, 5% too large."""

    def draw(self, key, distribution):
        draws = super().draw(key, distribution)
        return gd.Draws(draws.values, scores=1.05 * draws.scores)


def test_an_unbiased_gradient_passes_and_a_five_percent_bias_does_not():
    result = gd.check(bernoulli_program, LOGITS, key=KEY, kwargs={"target": 0.5})
    assert result
    assert result.reference == "enumeration"
    assert result.detectable_bias < 0.05
    np.testing.assert_allclose(result.exact, jax.grad(compute_expected)(LOGITS, 0.5), rtol=1e-5)
    assert "No bias found in the gradient" in repr(result)

    biased = gd.check(bernoulli_program, LOGITS, key=KEY, estimators={"z": Inflated()})
    assert not biased.unbiased
    assert "Biased gradient" in repr(biased)


def test_a_discontinuity_alongside_a_differentiable_path_is_detected():
    def program(loc, height):
        z = gd.sample("z", gd.Normal(loc, 1.0), gd.Pathwise())
        gd.cost("cost", z + height * jax.lax.stop_gradient(1.0 * (z > 0)))

    result = gd.check(program, 0.0, 0.125, key=KEY)  # a bias of 5%
    assert (result.unbiased, result.reference, result.mean, result.variance) == (False, "score", 1, 0)
    np.testing.assert_allclose(result.exact, 1 + 0.125 * norm.pdf(0), rtol=0.01)
    assert gd.check(program, 0.0, 0.0, key=KEY)  # the estimate has no error, so the reference's must be allowed for


def test_a_hessian_is_shaped_like_jaxs():
    def logits(params):
        return params["logits"] * params["scale"]

    params = {"logits": LOGITS, "scale": 0.7}
    result = gd.check(lambda params: bernoulli_program(logits(params)), params, key=KEY, order=2)
    assert result.unbiased
    exact = jax.jit(jax.hessian(lambda params: compute_expected(logits(params))))(params)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5, strict=True),
        result.exact,
        compute_exact_float64(exact),
    )


def compute_exact_float64(tree):
    return jax.tree.map(lambda x: np.asarray(x, float), tree)


def test_a_large_hessian_is_seen_along_a_direction():
    def logits(weights):
        return weights.reshape(2, 20).sum(1)

    weights = jnp.linspace(-0.1, 0.1, 40)
    result = gd.check(lambda w: bernoulli_program(logits(w)), weights, key=KEY, order=2, estimators={"z": Inflated()})
    hessian = jax.jit(jax.hessian(lambda w: compute_expected(logits(w))))(weights)
    np.testing.assert_allclose(result.exact, hessian @ result.direction, rtol=1e-4)
    assert not result.unbiased


class Noisy(gd.Module):
    def __init__(self):
        self.logits = gd.TrainVar(LOGITS)
        self.other = gd.TrainVar(1.0)
        self.calls = gd.StateVar(0)


def test_variables_keep_their_values_and_other_randomness_rules_out_enumeration():
    def program(model):
        model.calls += 1
        bernoulli_program(model.logits.value, target=0.2 + jax.random.normal(gd.key()) + 0 * model.other.value)

    model = Noisy()
    result = gd.check(program, model, key=KEY, wrt="logits", draws=5000)
    assert (result.unbiased, result.reference, result.draws, list(result.mean)) == (True, "score", 5000, ["logits"])
    assert model.calls.value == 0


def test_estimates_that_are_not_finite_fail():
    class Broken(gd.Score):
        def correction(self, distribution, draws, costs):
            return jnp.nan * draws.scores

    result = gd.check(bernoulli_program, LOGITS, key=KEY, estimators={"z": Broken()}, draws=10)
    assert not result
    assert "infinite or NaN" in repr(result)


@pytest.mark.parametrize(
    ("args", "options", "message"),
    [
        ((LOGITS, bernoulli_program), {}, "takes a program"),
        ((bernoulli_program,), {}, "takes a program"),
        ((bernoulli_program, jnp.arange(2)), {}, "no floats"),
        ((bernoulli_program, jnp.zeros(0)), {}, "no floats"),
        ((lambda t: gd.cost("c", gd.sample("z", Uniform(0.0, t))), 1.0), {}, "no reference"),
        ((bernoulli_program, LOGITS), {"order": 3}, "order"),
        ((bernoulli_program, LOGITS), {"draws": 1}, "draws"),
        ((bernoulli_program, LOGITS), {"estimators": {"y": gd.Score()}}, "'y'"),
        ((bernoulli_program, LOGITS), {"estimators": {"z": gd.DisARM()}, "order": 2}, "DisARM"),
    ],
)
def test_bad_arguments(args, options, message):
    with pytest.raises(gd.GradiceError, match=message):
        gd.check(*args, key=KEY, **options)


def test_a_discontinuity_that_pathwise_accepts_is_found_against_the_score():
    def program(loc):
        z = gd.sample("z", gd.Normal(loc, 1.0), gd.Pathwise())
        gd.cost("step", z * jnp.array([1.0, 3.0])[(z > 1).astype(int)])

    result = gd.check(program, 0.0, key=KEY, draws=5000)
    assert result.reference == "score"
    assert not result
