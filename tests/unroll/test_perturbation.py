import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy.stats import norm

import gradice as gd
from tests.statistics import assert_unbiased

KEY = jax.random.key(0)


class Threshold(gd.Module):
    def __init__(self):
        self.bias = gd.TrainVar(0.3)
        self.gain = gd.TrainVar(2.0)
        self.offset = gd.StateVar(0.1)

    def __call__(self, x):
        return self.gain.value * (x + self.bias.value + self.offset.value > 0)


def test_evolution_on_some_weights_and_backpropagation_on_the_rest():
    xs = np.array([-1.0, -0.2, 0.4], np.float32)

    def program(model):
        with gd.plate("data", xs) as x, gd.use_values(model, gd.perturb("weights", model, 0.5, 4, wrt="bias")):
            gd.cost("output", model(x))

    model = Threshold()
    exact = [2 * norm.pdf(xs + 0.4, scale=0.5).mean(), norm.cdf(xs + 0.4, scale=0.5).mean()]
    assert_unbiased(lambda key: gd.grad(gd.expectation(program))(model, key=key), exact, draws=20_000)


def test_sigma_is_learned_through_a_scan_and_a_blackbox():
    square = gd.blackbox(np.square, batched=True)

    def program(params):
        weights = gd.perturb("weights", params["weights"], params["sigma"], k=8)

        def body(x, _):
            gd.cost("square", square(x))
            return x + weights["step"].sum(), None

        gd.scan(body, weights["start"], length=2)

    def smoothed(params):
        w, s = params["weights"], params["sigma"]
        return w["start"] ** 2 + (w["start"] + w["step"].sum()) ** 2 + 2 * s["start"] ** 2 + 2 * s["step"] ** 2

    params = {"weights": {"start": 0.5, "step": jnp.array([0.2, -0.4])}, "sigma": {"start": 0.5, "step": 0.7}}
    gradient = jax.grad(gd.expectation(program))
    assert_unbiased(lambda key: gradient(params, key=key), jax.grad(smoothed)(params), draws=60_000)


def test_a_plain_pytree_preserves_its_structure_and_rows_share_the_sample():
    tree = {"a": [jnp.zeros(2, jnp.bfloat16), jnp.zeros(())], "b": jnp.zeros(()), "count": jnp.int32(3)}

    def program(tree):
        with gd.plate("rows", 3) as row:
            drawn = gd.perturb("weights", tree, wrt="a")
            return drawn, drawn["a"][1] + 0 * row

    drawn, by_row = gd.run(program)(tree, key=KEY)
    assert jax.tree.map(lambda x: (x.shape, x.dtype), drawn) == jax.tree.map(lambda x: (x.shape, x.dtype), tree)
    assert (drawn["b"], drawn["count"]) == (0, 3)
    assert by_row[0] == by_row[1] == by_row[2] != 0


def test_memory_does_not_grow_with_the_batch():
    def program(weights, xs):
        with gd.plate("data", xs) as x:
            gd.cost("error", (gd.perturb("weights", weights, k=64) @ x).argmax() != 0)

    shapes = (jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(1000, 1000), (128, 1000)])
    compiled = jax.jit(jax.grad(gd.expectation(program))).lower(*shapes, key=KEY).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.2e9


def test_a_trainer_lowers_a_cost_that_has_no_derivative():
    def program(model, xs):
        with gd.use_values(model, gd.perturb("weights", model, 0.3, 16, wrt="bias")), gd.plate("data", xs) as x:
            gd.cost("error", (model(x) > 0) != (x > 1))

    model = Threshold()
    gd.Trainer(program, model, optax.adam(0.05)).fit(np.linspace(-2, 4, 64, dtype=np.float32), steps=80, batch_size=64)
    np.testing.assert_allclose(model.bias.value, -1.1, atol=0.15)


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ((jnp.ones(2), "weights"), {}, "its name"),
        (("weights", {"a": 1}), {}, "1.0 for 1"),
        (("weights", Threshold()), {"wrt": "offset"}, "no weight that wrt='offset'"),
        (("weights", Threshold()), {"wrt": ("gain", "bais")}, "did you mean 'bias'"),
        (("weights", jnp.ones(2), -0.1), {}, "positive"),
        (("weights", jnp.ones(2), jnp.ones(3)), {}, r"shape \(3,\)"),
        (("weights", {"a": 1.0}, {"b": 1.0}), {}, "structure"),
        (("weights", jnp.ones(2)), {"k": 3}, "even"),
    ],
)
def test_bad_arguments(args, kwargs, message):
    with pytest.raises(gd.GradiceError, match=message):
        gd.run(lambda: gd.perturb(*args, **kwargs))(key=KEY)


def test_check_finds_a_perturbed_site_unbiased():
    def program(weight):
        gd.cost("step", gd.perturb("weights", weight, 0.5, 4) > 0)

    result = gd.check(program, 0.3, key=KEY, draws=20_000)
    assert result.unbiased
    np.testing.assert_allclose(result.mean, norm.pdf(0.3, scale=0.5), rtol=0.02)
