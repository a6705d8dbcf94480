import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import special, stats

import gradice as gd
from gradice.distributions import arrays
from tests.statistics import assert_unbiased

INF = np.inf
LOGITS = np.array([-INF, -30, -2, 0, 0.3, 30, INF])
KEY = jax.random.key(0)


@pytest.fixture(params=[np.float32, np.float64])
def dtype(request):
    with jax.enable_x64(request.param is np.float64):
        yield request.param


def assert_close(actual, expected, dtype=np.float32, atol=0.0):
    np.testing.assert_allclose(actual, expected, rtol=50 * np.finfo(dtype).eps, atol=atol)


def differentiate_twice(f, *args):
    """f and its first two derivatives in the first argument, for each row of the arguments."""
    return jax.jit(jax.vmap(lambda *a: (f(*a), jax.jacrev(f)(*a), jax.hessian(f)(*a))))(*args)


def wrap_in_scan(f):
    return lambda *args: jax.lax.scan(lambda _, __: (None, f(*args)), None, length=1)[1][0]


class TestBernoulli:
    @pytest.mark.parametrize("wrap", [lambda f: f, wrap_in_scan])
    def test_log_prob_is_accurate_to_second_order(self, dtype, wrap):
        logits, values = (x.ravel().astype(dtype) for x in np.meshgrid(LOGITS, [0, 1]))
        f, gradient, curvature = differentiate_twice(
            wrap(lambda t, v: gd.Bernoulli(logits=t).log_prob(v)), logits, values
        )
        sign, logits = 2.0 * values - 1, logits.astype(float)
        assert f.dtype == dtype
        assert_close(f, special.log_expit(sign * logits), dtype)
        assert_close(gradient, sign * special.expit(-sign * logits), dtype)
        assert_close(curvature, -special.expit(logits) * special.expit(-logits), dtype)

    def test_a_relaxed_value_has_the_logit_as_its_gradient_even_at_a_corner(self):
        values = np.array([0, 0.25, 1], np.float32)
        f, gradient, _ = differentiate_twice(lambda v: gd.Bernoulli(logits=1.5).log_prob(v), values)
        assert_close(f, values * 1.5 + special.log_expit(-1.5))
        assert_close(gradient, 1.5)

    def test_probs_of_zero_and_one(self):
        probs, values = np.array([[0, 0, 1, 1, 0.2], [0, 1, 0, 1, 1]], np.float32)
        f, gradient, curvature = differentiate_twice(lambda p, v: gd.Bernoulli(probs=p).log_prob(v), probs, values)
        assert_close(f, [0, -INF, -INF, 0, np.log(0.2)])
        assert_close(np.array([gradient, curvature])[:, [0, 3, 4]], [[-1, 1, 5], [-1, -1, -25]])

    def test_entropy_and_kl(self, dtype):
        def f(t):
            return jnp.stack([gd.Bernoulli(logits=t).entropy(), gd.Bernoulli(logits=t).kl(gd.Bernoulli(logits=0.5))])

        value, gradient, curvature = differentiate_twice(f, LOGITS.astype(dtype))
        p, q, t = special.expit(LOGITS), special.expit(-LOGITS), np.nan_to_num(LOGITS, posinf=0, neginf=0)
        kl = special.rel_entr(p, special.expit(0.5)) + special.rel_entr(q, special.expit(-0.5))
        atol = 10 * np.finfo(dtype).eps
        assert_close(value.T, [special.entr(p) + special.entr(q), kl], dtype, atol)
        assert_close(gradient.T, [-p * q * t, p * q * (t - 0.5)], dtype, atol)
        assert_close(curvature.T, [-p * q * (1 + (q - p) * t), p * q * (1 + (q - p) * (t - 0.5))], dtype, atol)

    def test_kl_is_infinite_only_where_the_other_rules_out_a_possible_outcome(self):
        kl = jax.jit(lambda a, b: gd.Bernoulli(logits=a).kl(gd.Bernoulli(logits=b)))
        assert_close(kl(np.array([INF, 0, -INF, 200]), np.array([INF, INF, INF, -1])), [0, INF, INF, np.log1p(np.e)])

    def test_samples(self):
        logits = LOGITS.astype(np.float32)
        assert_unbiased(gd.Bernoulli(logits=logits).sample, special.expit(LOGITS), draws=20_000)


CHOICES = np.array([[0, 0, 0], [0, 0, -INF], [30, 0, -30], [INF, 0, -INF], [0.3, -1, 2]])
CHANCES = special.softmax(np.clip(CHOICES, -1e3, 1e3), -1)


class TestChoices:
    @pytest.mark.parametrize("family", [gd.Categorical, gd.OneHot])
    def test_log_prob_is_correct_to_second_order(self, dtype, family):
        value = 0 if family is gd.Categorical else np.eye(3, dtype=dtype)[0]
        f, gradient, curvature = differentiate_twice(lambda t: family(logits=t).log_prob(value), CHOICES.astype(dtype))
        p, atol = CHANCES, 4 * np.finfo(dtype).eps
        assert f.dtype == dtype
        assert_close(f, np.log(p[:, 0]), dtype, atol)
        assert_close(gradient, np.eye(3)[0] - p, dtype, atol)
        assert_close(curvature, p[:, None] * p[..., None] - p[..., None] * np.eye(3), dtype, atol)

    def test_entropy_and_kl(self, dtype):
        def f(t):
            q = gd.Categorical(logits=t)
            return jnp.stack([q.entropy(), q.kl(gd.OneHot(probs=np.array([0.5, 0.25, 0.25], dtype))), q.kl(q)])

        value, gradient, curvature = differentiate_twice(f, CHOICES.astype(dtype))
        p, entropy, atol = CHANCES, special.entr(CHANCES).sum(-1), 10 * np.finfo(dtype).eps
        assert_close(value.T, [entropy, special.rel_entr(p, [0.5, 0.25, 0.25]).sum(-1), 0 * entropy], dtype, atol)
        assert_close(gradient[:, 0], special.entr(p) - p * entropy[:, None], dtype, atol)
        assert np.isfinite(curvature).all()

    @pytest.mark.parametrize("classes", [3, 300])
    def test_what_is_not_a_class_is_impossible(self, classes):
        logits = np.sin(np.arange(2.0 * classes)).reshape(2, 1, classes)
        values = np.tile([-1, classes, 0.5, 2], (2, 1))
        expected = np.where([0, 0, 0, 1], special.log_softmax(logits, -1)[..., 2], -INF)
        assert_close(jax.jit(lambda t, v: gd.Categorical(logits=t).log_prob(v))(logits, values), expected)

    def test_a_relaxed_value(self):
        log_prob = jax.jit(lambda v: gd.OneHot(probs=[0.2, 0.8, 0]).log_prob(v))
        expected = [0.25 * np.log(0.2) + 0.75 * np.log(0.8), -INF]
        assert_close(log_prob(np.array([[0.25, 0.75, 0], [0.5, 0, 0.5]])), expected)

    def test_samples_among_few_classes(self):
        assert_unbiased(gd.OneHot(logits=CHOICES).sample, CHANCES, draws=20_000)

    def test_samples_among_many_classes_are_those_of_jax(self):
        logits = np.where(np.arange(150) % 3, np.sin(np.arange(150)), -INF)
        actual = jax.jit(lambda: gd.Categorical(logits=logits).sample(KEY, (2000,)))()
        np.testing.assert_array_equal(actual, jax.random.categorical(KEY, logits, shape=(2000,)))


@pytest.mark.parametrize("end", [0, 1])
def test_the_most_extreme_noise_does_not_pick_a_negligible_outcome(monkeypatch, end):
    noise = end * (1 - np.finfo(np.float32).eps)  # the ends of the range of jax.random.uniform
    monkeypatch.setattr(arrays.jax.random, "uniform", lambda key, shape, dtype: jnp.full(shape, noise, dtype))

    def draw():
        return gd.Bernoulli(logits=[-30, 30]).sample(KEY), gd.Categorical(logits=[-30, 0, 0.3, -INF]).sample(KEY)

    bernoullis, choice = jax.jit(draw)()
    assert bernoullis.tolist() == [0, 1]
    assert choice == 1 + end


class TestNormal:
    def test_formulas(self, dtype):
        def f(loc, scale):
            q = gd.Normal(loc, scale)
            return q.log_prob(0.5), q.entropy(), q.kl(gd.Normal(1, 2)), q.mean, q.mode

        loc, reference = np.array([0, -3], dtype), stats.norm([0, -3], 0.75)
        kl = [stats.norm(m, 0.75).expect(lambda x: -stats.norm(1, 2).logpdf(x)) for m in (0, -3)] - reference.entropy()
        expected = reference.logpdf(0.5), reference.entropy(), kl, loc, loc
        assert_close(jax.jit(f)(loc, dtype(0.75)), expected, dtype, atol=1e-9)

    def test_samples(self):
        assert_unbiased(lambda key: gd.Normal(1.0, 2.0).sample(key) ** np.arange(1, 3), [1, 5], draws=30_000)


@pytest.mark.parametrize(
    ("make", "batch", "event", "sample_dtype"),
    [
        (lambda x: gd.Bernoulli(logits=x), (2, 3), (), jnp.bfloat16),
        (lambda x: gd.Bernoulli(probs=x), (2, 3), (), jnp.bfloat16),
        (lambda x: gd.Categorical(logits=x), (2,), (), jnp.int32),
        (lambda x: gd.OneHot(probs=x), (2,), (3,), jnp.bfloat16),
        (lambda x: gd.Normal(x, 1.0), (2, 3), (), jnp.bfloat16),
    ],
)
def test_shapes_and_dtypes_with_bfloat16_parameters(make, batch, event, sample_dtype):
    def f(x):
        q = jax.tree.map(lambda leaf: leaf, make(x))
        assert (q.batch_shape, q.event_shape) == (batch, event)
        z = q.sample(jax.random.PRNGKey(0), (5,))
        return z, q.mode, q.log_prob(z), q.entropy(), q.kl(q)

    results = jax.eval_shape(f, jax.ShapeDtypeStruct((2, 3), jnp.bfloat16))
    assert [x.shape for x in results] == [(5, *batch, *event), (*batch, *event), (5, *batch), batch, batch]
    assert [x.dtype for x in results] == [sample_dtype] * 2 + [jnp.float32] * 3


def test_modes_and_means_from_lists_and_integers():
    def f():
        bernoulli, categorical = gd.Bernoulli(logits=[-1, 2]), gd.Categorical(probs=[0.1, 0.1, 0.3])
        return (
            bernoulli.mode,
            bernoulli.mean,
            gd.Bernoulli(probs=[0.4, 0.6]).mode,
            categorical.mode,
            categorical.mean,
            gd.OneHot(logits=[0, 1]).mode,
        )

    for actual, expected in zip(jax.jit(f)(), ([0, 1], special.expit([-1, 2]), [0, 1], 2, 1.4, [0, 1]), strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gd.Bernoulli(0.3), "exactly one keyword"),
        (lambda: gd.OneHot(), "exactly one keyword"),
        (lambda: gd.Categorical(logits=[0.0], probs=[1.0]), "exactly one keyword"),
        (lambda: gd.Bernoulli(probs=[0.5, 1.5]), r"in \[0, 1\]"),
        (lambda: gd.Bernoulli(probs=np.nan), r"in \[0, 1\]"),
        (lambda: gd.Categorical(probs=[-0.5, 1.0]), r"in \[0, 1\]"),
        (lambda: gd.Categorical(probs=[0.0, 0.0]), "not all 0"),
        (lambda: gd.Categorical(logits=0.0), "last axis"),
        (lambda: gd.OneHot(logits=[]), "last axis"),
        (lambda: gd.Bernoulli(logits="high"), "real numbers"),
        (lambda: gd.Bernoulli(logits=KEY), "real numbers"),
        (lambda: gd.Normal(0.0, -1.0), "positive"),
        (lambda: gd.Normal(0.0, 0), "positive"),
        (lambda: gd.Normal(np.zeros(2), np.ones(3)), "do not broadcast"),
        (lambda: gd.Normal().sample((3,), KEY), "random key"),
        (lambda: gd.Normal().sample(KEY, (-1,)), "shape"),
        (lambda: gd.Bernoulli(logits=np.zeros(3)).log_prob(np.zeros((3, 1))), "neither broadcasts"),
        (lambda: gd.Normal(np.zeros(3)).log_prob(np.zeros((3, 1))), "neither broadcasts"),
        (lambda: gd.Categorical(logits=np.zeros((3, 2))).log_prob(np.zeros((3, 1))), "neither broadcasts"),
        (lambda: gd.OneHot(logits=np.zeros(3)).log_prob(1), "use gd.Categorical"),
        (lambda: gd.Bernoulli(logits=0.0).kl(gd.Normal()), "another gd.Bernoulli"),
        (lambda: gd.OneHot(logits=np.zeros(3)).kl(gd.OneHot(logits=np.zeros(1))), "same classes"),
    ],
)
def test_bad_input_is_rejected_even_under_a_trace(call, message):
    with pytest.raises(gd.ArgumentError, match=message):
        jax.eval_shape(call)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: gd.Normal(0.0, x).sample(KEY),
        lambda x: gd.Bernoulli(probs=x).log_prob(0),
        lambda x: gd.Bernoulli(probs=1 - x).mean,
        lambda x: gd.Categorical(probs=[x, 1.0]).log_prob(1),
    ],
)
def test_a_traced_parameter_out_of_range_gives_nan_and_not_a_wrong_number(f):
    value, gradient = jax.jit(jax.vmap(jax.value_and_grad(f)))(np.array([0.5, -0.5]))
    assert np.isnan([value, gradient]).tolist() == [[False, True]] * 2


def test_a_subclass_needs_only_sample_and_log_prob():
    class Exponential(gd.Distribution):
        def __init__(self, rate):
            self.rate = rate

        def sample(self, key, shape=()):
            return jax.random.exponential(key, (*shape, *jnp.shape(self.rate))) / self.rate

        def log_prob(self, value):
            return jnp.log(self.rate) - self.rate * value

    loss = gd.expectation(lambda rate: gd.cost("wait", gd.sample("t", Exponential(rate))))
    assert_unbiased(lambda key: jax.value_and_grad(loss)(2.0, key=key), (0.5, -0.25), draws=20_000)
    assert Exponential(np.ones(3)).batch_shape == (3,)
    with pytest.raises(gd.GradiceError, match="Exponential does not define entropy"):
        Exponential(1.0).entropy()


def test_repr():
    assert repr(gd.Bernoulli(probs=np.zeros((2, 3)))) == "Bernoulli(probs=float32[2, 3])"
    assert repr(gd.Normal(0.0, 2.0)) == "Normal(loc=0.0, scale=2.0)"
