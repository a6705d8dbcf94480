"""Continuous functions need no site, so that no ordinary network is rejected or made noisy."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax, random

import gradice as gd
from tests.engine.listings import collect_programs

TARGETS = np.array([[0.1, 0.2, 0.3, 0.4], [0.7, 0.1, 0.1, 0.1]], np.float32)
LABELS = np.array([1, 3])


def assert_continuous(function):
    """Neither a site nor a guard is added for x ~ Normal(θ, 1) of shape (2, 4)."""

    def program(theta):
        noise = random.normal(gd.key(), (2, 4))
        gd.cost("c", sum(jnp.sum(leaf**2) for leaf in jax.tree.leaves(function(theta + noise))))

    programs = collect_programs(program, TARGETS)
    assert programs["bind"].sites == ()
    assert "gradice_limit" not in str(programs["bind"])


def count_required(function):
    parameters = inspect.signature(function).parameters.values()
    return sum(p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD for p in parameters)


ACTIVATIONS = [name for name, x in vars(jax.nn).items() if callable(x) and name[0] != "_" and count_required(x) == 1]


@pytest.mark.parametrize("name", [name for name in ACTIVATIONS if name != "get_scaled_dot_general_config"])
def test_jax_nn(name):
    assert_continuous(getattr(jax.nn, name))


def make_optax_call(name):
    loss = getattr(optax.losses, name)
    if name == "ctc_loss" or name == "ctc_loss_with_forward_probs":
        return lambda x: loss(x[None], jnp.zeros((1, 2)), LABELS[None, :1], jnp.zeros((1, 1)))
    if name == "triplet_margin_loss":
        return lambda x: loss(x, TARGETS, -x)
    if name == "make_fenchel_young_loss":
        return lambda x: loss(jax.nn.logsumexp)(x, TARGETS)
    if name == "smooth_labels":
        return lambda x: loss(x, 0.1)
    takes_labels = "integer" in name or (name.startswith("multiclass") and "dice" not in name) or name == "ntxent"
    return lambda x: loss(x, LABELS if takes_labels else TARGETS)


@pytest.mark.parametrize("name", [name for name, x in vars(optax.losses).items() if callable(x) and name[0] != "_"])
def test_optax_losses(name):
    assert_continuous(make_optax_call(name))


FUNCTIONS = {
    "attention": lambda x: jax.nn.dot_product_attention(*[x[:, None]] * 3, is_causal=True),
    "clip": lambda x: (jnp.clip(x, -1, x[0]), lax.clamp(-1.0, x, 1.0), jnp.abs(x), x.min(), x.max(1), jnp.ptp(x)),
    "norms": lambda x: [jnp.linalg.norm(x, order, axis=1) for order in (1, 2, 3, jnp.inf)] + [jnp.linalg.norm(x, 2)],
    "moments": lambda x: (x.std(), x.var(0), jnp.median(x), jnp.quantile(x, 0.3), jnp.nanmean(x), jnp.nan_to_num(x)),
    "validation": lambda x: gd.Normal(0.0, 1 + x**2).log_prob(x),
    "LayerNorm": lambda x: gd.nn.LayerNorm(4)(x),
    "sorted values": lambda x: (jnp.sort(x), lax.top_k(x, 2)[0], lax.cummax(x, 1)),
    "interp": lambda x: (jnp.interp(x, jnp.arange(4.0), x[0]), jnp.interp(0.3, jnp.sort(x[0]), x[1])),
    "map_coordinates": lambda x: jax.scipy.ndimage.map_coordinates(TARGETS, list(x), 1),
    "safe sqrt": lambda x: jnp.where(x > 0, jnp.sqrt(jnp.where(x > 0, x, 1)), 0),
    "safe norm": lambda x: jnp.where((s := (jax.nn.relu(x) ** 2).sum()) == 0, 0, jnp.sqrt(jnp.where(s == 0, 1, s))),
    "safe entropy": lambda x: jnp.where(x > 0, x * jnp.log(jnp.where(x > 0, x, 1)), 0),
    "unsafe log1p": lambda x: jnp.where(x > 0, jnp.log1p(x), 0),
    "gate": lambda x: x * (x > 0) + jnp.where(x >= 0, x, 0.2 * x),
    "huber": lambda x: jnp.where(jnp.abs(x) < 1, x**2 / 2, jnp.abs(x) - 0.5),
    "soft threshold": lambda x: jnp.sign(x) * jnp.maximum(jnp.abs(x) - 1, 0),
    "clip by norm": lambda x: optax.clip_by_global_norm(1.0).update(x, ())[0],
    "triangle wave": lambda x: jnp.abs(x % 2 - 1) + jnp.abs(x - jnp.round(x)),
    "max pooling": lambda x: lax.reduce_window(x, -jnp.inf, lax.max, (1, 2), (1, 2), "VALID"),
    "special": lambda x: [getattr(jax.scipy.special, f)(x) for f in ("ndtr", "log_ndtr", "erf", "expit", "i0e")],
    "densities": lambda x: [getattr(jax.scipy.stats, f).logpdf(x) for f in ("norm", "laplace", "logistic", "cauchy")],
    "linear algebra": lambda x: (
        jnp.linalg.solve(x[:, :2], x),
        jnp.linalg.cholesky(x @ x.T),
        jnp.linalg.eigvalsh(x @ x.T),
    ),
    "in a scan": lambda x: lax.scan(lambda h, row: (jax.nn.elu(h + row), h), x[0], x),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_common_functions(name):
    assert_continuous(FUNCTIONS[name])


def test_numpyro():
    library = pytest.importorskip("numpyro.distributions")
    constraints = [
        getattr(library.constraints, name) for name in ("positive", "unit_interval", "simplex", "ordered_vector")
    ]
    families = library.Normal, library.Laplace, library.Gamma, library.LogNormal, library.Weibull, library.Cauchy

    def compute(x):
        bijectors = [library.biject_to(constraint) for constraint in constraints]
        densities = [family(jnp.exp(x[0]), 1.0).log_prob(jnp.exp(x)) for family in families]
        return (
            [(f(x), f.inv(f(x)), f.log_abs_det_jacobian(x, f(x))) for f in bijectors],
            densities,
            library.Beta(2.0, jnp.exp(x)).log_prob(jax.nn.sigmoid(x)),
            library.Bernoulli(logits=x).log_prob(1),
            library.Poisson(jnp.exp(x)).log_prob(2),
        )

    assert_continuous(compute)


def test_distrax():
    library = pytest.importorskip("distrax")

    def compute(x):
        spline = library.RationalQuadraticSpline(jnp.resize(x, (10,)), -2.0, 2.0)
        bijectors = spline, library.Tanh(), library.Sigmoid(), library.ScalarAffine(x[0], jnp.exp(x[1]))
        return (
            [(f.forward_and_log_det(x), f.inverse_and_log_det(jax.nn.sigmoid(x))) for f in bijectors],
            library.Transformed(library.Normal(x[0], 1.0), library.Tanh()).log_prob(jnp.tanh(x)),
            library.Categorical(logits=x).log_prob(LABELS),
            library.Laplace(x, 1.0).log_prob(0.3),
        )

    assert_continuous(compute)


@pytest.mark.parametrize("name", ["gate", "interp"])
def test_a_site_keeps_the_samples_and_the_gradient_of_pathwise(name):
    def program(theta):
        gd.cost("c", jax.tree.leaves(FUNCTIONS[name](gd.sample("x", gd.Normal(theta, 1.0))))[0].sum())

    default, named = (
        jax.grad(gd.expectation(program, estimators=choice))(TARGETS, key=random.key(0))
        for choice in (None, gd.Pathwise())
    )
    np.testing.assert_array_equal(default, named)
