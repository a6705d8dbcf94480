"""Every distribution and estimator traces with no implicit promotion of a rank or a dtype."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradice as gd
from gradice.methods.catalog import list_applicable
from tests.helpers import KEY

SHAPE = (2, 3)
FAMILIES = {
    "Bernoulli(logits)": lambda x: gd.Bernoulli(logits=x),
    "Bernoulli(probs)": lambda x: gd.Bernoulli(probs=x),
    "Categorical": lambda x: gd.Categorical(logits=x),
    "OneHot": lambda x: gd.OneHot(probs=x),
    "Normal": lambda x: gd.Normal(x, x[0]),
}


@pytest.fixture(params=[(jnp.bfloat16, True), (jnp.float32, False)], ids=["bfloat16", "float32"])
def parameter(request):
    dtype, wide = request.param
    with jax.enable_x64(wide), jax.numpy_rank_promotion("raise"), jax.numpy_dtype_promotion("strict"):
        yield jax.ShapeDtypeStruct(SHAPE, dtype)


@pytest.mark.parametrize("make", [*FAMILIES.values(), lambda x: gd.Categorical(logits=jnp.tile(x, 50))])
def test_methods(make, parameter):
    def call_all(x):
        q = make(x)
        z = q.sample(KEY, (4,))
        others = [make(x[:1]), make(x.astype(float))]
        log_probs = [q.log_prob(value) for value in (z, z[0, 0], z.astype(int), z.astype(bool), z.astype(float))]
        return [q.entropy(), *map(q.kl, others), *log_probs], z, q.mean, q.mode, q._faults()

    results, z, *_ = jax.eval_shape(call_all, parameter)
    assert z.shape[:2] == (4, 2)
    assert all(result.dtype in (np.float32, np.float64) for result in results)


@pytest.mark.parametrize("family", FAMILIES)
def test_estimators(family, parameter):
    make = FAMILIES[family]
    example = make(np.full(SHAPE, 0.5))
    others = [gd.Importance(example), gd.RELAX(jnp.sum), gd.LAX(jnp.sum), gd.GumbelSoftmax(np.float32(0.5), hard=True)]
    estimators = list_applicable(example) + [estimator for estimator in others if estimator.supports(example)]

    def terms(x, estimator):
        draws = estimator.draw(KEY, make(x))
        lead = draws.values.shape[:1] if estimator.plate is None else ()
        value = jnp.ones(lead)  # costs have the default float type, whatever the site's is
        costs = gd.Downstream(value, None if lead else value, jnp.ones_like(draws.values))
        parts = draws.values, draws.weights, draws.scores
        parts += estimator.correction(make(x), draws, costs), estimator.fit(make(x), draws, costs)
        return sum(part.astype(float).sum() for part in parts if part is not None)

    for estimator in estimators:
        assert jax.eval_shape(jax.grad(terms), parameter, estimator) == parameter, estimator
