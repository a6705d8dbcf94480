"""All of gradice, with JAX's implicit promotion of ranks and dtypes forbidden. `make test-strict` sets the flags.

A forbidden promotion is an error when the code is traced, so most of these tests trace and compile nothing.
"""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from gradice import nn
from gradice.methods.catalog import list_applicable
from gradice.variables.staging.scopes import Transaction
from tests.helpers import KEY, sigmoid, sigmoid_derivative

# The default float, and a narrower one that would be widened by accident.
DTYPES = [jnp.float64, jnp.float32] if jax.config.jax_enable_x64 else [jnp.float32, jnp.bfloat16]


@pytest.fixture(params=DTYPES, ids=lambda dtype: dtype.__name__)
def dtype(request):
    return request.param


def ones(*shape, dtype=float):
    return jnp.asarray(np.ones(shape), dtype)


def assert_differentiable(loss, first, *args):
    """Traces the gradient, which must have the shapes and dtypes of what it is for."""

    def gradient():
        with Transaction():  # which drops the writes to variables
            return gd.grad(loss)(first, *args)

    grads = jax.eval_shape(gradient)
    weights = gd.state(first, gd.TrainVar) if isinstance(first, gd.Module) else first
    assert jax.tree.map(lambda x: (x.shape, x.dtype), grads) == jax.tree.map(lambda x: (x.shape, x.dtype), weights)


def test_the_flags_are_on():
    assert (jax.config.jax_numpy_rank_promotion, jax.config.jax_numpy_dtype_promotion) == ("raise", "strict")


LAYERS = {
    "Linear": lambda dtype: nn.Linear(3, 2, dtype=dtype),
    "MLP": lambda dtype: nn.MLP([3, 2, 2], dtype=dtype),
    "Conv": lambda dtype: nn.Conv(3, 2, (2,), dtype=dtype),
    "ConvTranspose": lambda dtype: nn.ConvTranspose(3, 2, (2,), stride=2, dtype=dtype),
    "LayerNorm": lambda dtype: nn.LayerNorm(3, dtype=dtype),
    "BatchNorm": lambda dtype: nn.BatchNorm(3, dtype=dtype),
    "BatchNorm.eval": lambda dtype: nn.BatchNorm(3, dtype=dtype).eval(),
    "Dropout": lambda dtype: nn.Sequential(nn.Linear(3, 2, dtype=dtype), nn.Dropout(0.5)),
    "Embed": lambda dtype: nn.Sequential(lambda x: x.astype(int), nn.Embed(3, 2, dtype=dtype)),
    "GRUCell": lambda dtype: nn.GRUCell(3, 2, dtype=dtype),
}


@pytest.mark.parametrize("name", LAYERS)
def test_layers(name, dtype):
    def loss(layer, x):
        y = layer(x, ones(2, dtype=dtype)) if name == "GRUCell" else layer(x)
        assert y.dtype == dtype or x.dtype != dtype
        return y.sum()

    layer = LAYERS[name](dtype)
    for input_dtype in (*DTYPES, int):
        assert_differentiable(loss, layer, ones(2, 4, 3, dtype=input_dtype))


def test_batch_norm_in_a_plate(dtype):
    def program(norm, xs):
        with gd.plate("rows", xs, mask=np.array([True, True, False])) as x:
            gd.cost("cost", norm(x).sum())

    assert_differentiable(gd.expectation(program), nn.BatchNorm(2, dtype=dtype), ones(3, 4, 2, dtype=dtype))


TERMS = [term for name in gd.__all__ if isinstance(term := getattr(gd, name), gd.Term)]


@pytest.mark.parametrize("label_dtype", [float, int, bool])
def test_objectives(dtype, label_dtype):
    weights = [2, 0.5, np.float32(2), ones(dtype=int), gd.StateVar(ones(dtype=dtype)), optax.linear_schedule(0, 1, 9)]
    objective = sum(term * weights[i % 6] / weights[(i + 1) % 6] for i, term in enumerate(TERMS))
    objective += gd.l1_loss * weights[3] + (gd.cross_entropy.with_inputs(labels="classes").named("hard"))

    def loss(x, context):
        y = ones(4, 3, dtype=label_dtype)
        pairs = {"logits": x, "labels": y, "prediction": x, "target": y, "real_scores": y, "fake_scores": x}
        features = {"fake_features": [x, x.astype(float)], "real_features": [x, y]}
        q, prior = gd.Normal(x, 1.0), gd.Normal(ones(3), 2.0)
        return objective(context, **pairs, **features, q=q, prior=prior, classes=ones(4, dtype=int))

    for context in (gd.Context(), gd.Context(ones(dtype=int), ones(dtype=int)), gd.Context(np.int32(1), np.int32(8))):
        assert_differentiable(loss, ones(4, 3, dtype=dtype), context)


@pytest.mark.parametrize("transform", [gd.vmap, gd.parallel])
def test_mapped_writes(transform, dtype):
    written = [gd.StateVar(ones(2, dtype=kind)) for kind in (dtype, int, jnp.uint8, bool)]

    def row(weight, x):
        for variable in written:
            variable.assign(x.sum().astype(variable.dtype) + variable.value)
        return (weight.sum() * x * jax.random.normal(gd.key(), dtype=dtype)).sum()

    mapped = transform(row, in_axes=(None, 0))
    assert_differentiable(lambda w, xs: mapped(w, xs).sum(), ones(3, dtype=dtype), ones(4, 3, dtype=dtype))


def test_scan_gives_a_python_number_the_bodys_dtype(dtype):
    def loss(xs):
        return gd.scan(lambda total, x: (total + x, None), 0.0, xs)[0] + gd.scan(lambda _, x: (x, None), 0, xs)[0]

    assert_differentiable(loss, ones(3, dtype=dtype))


def test_variables_take_python_numbers_and_reject_other_dtypes(dtype, tmp_path):
    weight, count, flag = gd.TrainVar(ones(dtype=dtype)), gd.StateVar(0), gd.StateVar(False)
    weight.assign(2)
    count += 1
    for variable, value in [(count, 1.5), (flag, 1), (weight, ones(dtype=int))]:
        with pytest.raises(gd.StateError, match="cannot take"):
            variable.assign(value)
    variables = gd.VarCollection({"weight": weight, "count": count, "flag": flag, "keys": gd.RandomState(0)})
    with variables.replicate():
        assert weight.shape == (jax.local_device_count(),)
    gd.save(tmp_path / "file", variables)
    assert gd.load(tmp_path / "file", gd.state(variables)).weight == 2


METHODS = [gd.FullBackprop(), gd.TruncatedBackprop(2), gd.FullES(4, 0.1), gd.TruncatedES(4, 1, 2), gd.PES(4, 0.1, 2)]


@pytest.mark.parametrize(
    "method", [*METHODS, gd.ESSingle(4, np.float32(0.1), 2), gd.PES(4, np.float64(1), 2)], ids=repr
)
def test_unrolls(method, dtype):
    system = gd.Unroll(lambda theta, key: theta[0], lambda theta, x, t: (x * theta[0], x.sum()), horizon=3)

    def gradient(theta):
        return method.step(system, theta, method.init(system, theta, KEY), KEY)[1]

    theta = [ones(2, dtype=dtype), ones(3, dtype=DTYPES[1])]
    assert [x.dtype for x in jax.eval_shape(gradient, theta)] == [x.dtype for x in theta]


def test_adapt(dtype):
    def meta_loss(weights):
        return gd.adapt(weights, lambda w: (w**2).sum(), optax.adam(0.1), steps=2).sum()

    assert_differentiable(meta_loss, ones(2, 3, dtype=dtype))


@pytest.mark.parametrize("sigma", [0.1, 1, [0.1, np.ones(3, np.float32)]], ids=["float", "int", "tree"])
def test_perturb(sigma, dtype):
    def program(weights):
        gd.cost("cost", gd.perturb("weights", weights, sigma, k=4)[0].sum() > 0)

    assert_differentiable(gd.expectation(program), [ones(2, dtype=dtype), ones(2, 3, dtype=DTYPES[1])])


FAMILIES = [
    lambda x: gd.Bernoulli(logits=x),
    lambda x: gd.Categorical(logits=x),
    lambda x: gd.OneHot(logits=x),
    gd.Normal,
]


def sites():
    """Each family with the estimators that support it. One of each type is enough to reach its part of the engine."""
    seen = set()
    for make in FAMILIES:
        example = make(np.zeros(2))
        extra = [gd.Importance(example), gd.RELAX(jnp.sum), gd.LAX(jnp.sum), gd.Score(k=1, baseline=gd.Learned(0.5))]
        for estimator in [*extra, *list_applicable(example)]:
            kind = (
                type(estimator),
                type(getattr(estimator, "baseline", None)),
                isinstance(estimator, gd.Enumerate) and make,
            )
            if estimator.supports(example) and kind not in seen:
                seen.add(kind)
                yield pytest.param(make, estimator, id=f"{type(example).__name__}-{type(estimator).__name__}")


@pytest.mark.parametrize("make, estimator", list(sites()))
def test_estimators_in_a_program(make, estimator):
    dtype = jnp.float32

    def program(logits, xs):
        with gd.plate("rows", xs, mask=np.array([True, True, False]), total=10) as x:
            z = gd.sample("z", make(logits * x), estimator)
            gd.cost("cost", (z.astype(dtype) ** 2).sum(), weight=x[0] > 0)

    assert_differentiable(gd.expectation(program), ones(2, dtype=dtype), ones(3, 2, dtype=dtype))


def statements(logit, xs):
    def step(state, x):
        z = gd.sample("action", gd.Bernoulli(logits=state * x), gd.Score(k=1))
        gd.cost("reward", gd.blackbox(np.negative)(z))
        gd.metric("count", z.astype(int))
        return state + z, z

    with gd.plate("rows", xs, weights=np.array([1, 2, 0])) as x, gd.scope("inner"):
        gd.scan(step, logit, x, discount=0.9)
    with gd.plate("again", xs) as x, gd.plate("particles", 3):
        y = gd.sample("y", gd.Normal(logit + x[0]))
        gd.iwae("bound", gd.deterministic("log_weight", -(y**2)), "particles")
        return gd.average(gd.gather(y, "particles").sum(), "again")


def test_statements(dtype):
    logit, xs = ones(dtype=dtype), ones(3, 2, dtype=dtype)
    assert_differentiable(gd.expectation(statements), logit, xs)
    assert jax.eval_shape(lambda: gd.run(statements)(logit, xs, key=KEY)).shape == ()


def test_branches_and_loops(dtype):
    def program(logit, xs):
        def flip(_):
            gd.cost("flips", 1)
            return gd.sample("flip", gd.Bernoulli(logits=logit), gd.Score(k=1))

        with gd.plate("rows", xs) as x:
            gd.cond(x > 0, lambda: gd.cost("root", jnp.sqrt(logit * x)), lambda: None)
            gd.cost("choice", gd.switch(x.astype(int), [jnp.sin, jnp.cos], logit))
            gd.while_loop(lambda z: z == 0, flip, x * 0, max_steps=3, truncate=True)

    assert_differentiable(gd.expectation(program), ones(dtype=dtype), ones(3, dtype=dtype))


def test_second_derivatives_and_inner_expectations(dtype):
    def inner(logit):
        gd.cost("cost", gd.sample("z", gd.Bernoulli(logits=logit), gd.Score(k=2)))

    def outer(logit):
        gd.cost("regret", gd.adapt(logit, gd.expectation(inner), optax.sgd(1.0), steps=2))

    assert_differentiable(gd.grad(gd.expectation(inner)), ones(dtype=dtype))
    assert_differentiable(gd.expectation(outer), ones(dtype=dtype))


def bernoulli_program(logit, xs):
    with gd.plate("rows", xs) as x:
        gd.cost("cost", gd.sample("z", gd.Bernoulli(logits=logit * x), gd.Enumerate()))


def test_trace_and_check():
    logit, xs = jnp.float32(0.3), ones(4, dtype=jnp.float32)
    graph = gd.trace(bernoulli_program)(logit, xs, key=KEY)
    np.testing.assert_allclose(float(graph["cost"].value.reduce()), sigmoid(0.3), rtol=1e-5)
    result = gd.check(bernoulli_program, logit, xs, key=KEY, estimators={"z": gd.Score(k=2)}, progress=False)
    assert result.unbiased
    np.testing.assert_allclose(result.exact, sigmoid_derivative(0.3), rtol=1e-5)


def test_compare():
    options = {"key": KEY, "estimators": {"z": [gd.ARM()]}, "draws": 100, "progress": False}
    [row] = gd.compare(bernoulli_program, jnp.float32(0.3), ones(4, dtype=jnp.float32), **options).rows
    assert row.variance > 0


def test_trainer_and_optimizer(tmp_path):
    xs = np.ones(6, np.float32)
    trainer = gd.Trainer(bernoulli_program, jnp.float32(0.3), optax.sgd(1.0), directory=tmp_path, accumulate=2)
    history = trainer.fit(xs, steps=2, batch_size=4, validation=xs, best="loss", progress=False)
    np.testing.assert_allclose(history["loss"], sigmoid(np.array([0.3, 0.3 - sigmoid_derivative(0.3)])), rtol=1e-5)

    model = gd.VarCollection({"weight": gd.TrainVar(jnp.float32(1))})
    gd.Optimizer(model, optax.adam(0.1)).update(gd.grad(lambda model: model["weight"] ** 2)(model))
    np.testing.assert_allclose(model["weight"].value, 0.9, rtol=1e-5)


def test_marginals_chains_and_dreg(dtype):
    def program(logits, xs):
        with gd.plate("rows", xs) as x:
            with gd.marginalize("mixture"):
                mean = gd.sample("component", gd.OneHot(logits=logits))
                gd.observe("x", gd.Normal(mean, 1.0), x, where=x[0] > 0)
            step = lambda z, _: (gd.sample("z", gd.Bernoulli(logits=logits[0] + z), gd.Enumerate()), None)  # noqa: E731
            gd.cost("chain", gd.scan(step, x[0], length=2)[0])
        with gd.plate("particles", 2):
            gd.iwae("bound", -gd.sample_and_log_prob("y", gd.Normal(logits, 1.0), gd.DReG())[1], "particles")

    assert_differentiable(gd.expectation(program), ones(2, dtype=dtype), ones(3, 2, dtype=dtype))
