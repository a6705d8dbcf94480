"""MuProp and the default's other terms, against exact sums."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions
import optax
import pytest

import gradice as gd
from gradice.methods import defaults
from gradice.methods.muprop import method
from tests.helpers import KEY
from tests.statistics import assert_unbiased

pytestmark = pytest.mark.filterwarnings("ignore:.*compiled again")

BITS = np.float32(list(itertools.product([0, 1], repeat=8)))
WEIGHTS = np.float32(np.random.default_rng(0).normal(size=(8, 3))) / 2


@pytest.fixture(autouse=True)
def _select_for_few_variables(monkeypatch):
    """So that the programs are small enough to enumerate."""
    monkeypatch.setattr(defaults, "MIN_VARIABLE_COUNT", 8)


def derive_twice(function, theta, *arguments, **options):
    return jnp.stack(jax.value_and_grad(jax.grad(function))(theta, *arguments, **options))


def assert_right_to_second_order(program, exact, theta, draws=40_000, **options):
    loss = gd.expectation(program, **options)
    assert_unbiased(lambda key: derive_twice(loss, theta, key=key), derive_twice(exact, theta), draws=draws)


def measure_variance(program, theta, estimators=None, draws=1000):
    gradient = jax.grad(gd.expectation(program, estimators=estimators))
    return jax.jit(jax.vmap(lambda key: gradient(theta, key=key)))(jax.random.split(KEY, draws)).var(0).sum()


def list_notes(program, *args, **options):
    lines = gd.trace(program, **options)(*args, key=KEY).explain(brief=True).splitlines()
    return [line.removeprefix("note: ") for line in lines if line.startswith("note: ")]


def advance_walk(x, up):
    x = 0.8 * x + up
    return x, jnp.tanh(x / 3) + x**2 / 10


def walk(theta, key):
    def step(x, key):
        return advance_walk(x, jax.random.bernoulli(key, jax.nn.sigmoid(theta * (1 + x / 4))))

    return jax.lax.scan(step, 0.0, jax.random.split(key, 8))[1].sum()


def compute_exact_walk(theta):
    def weigh_path(path):
        def step(x, up):
            p = jax.nn.sigmoid(theta * (1 + x / 4))
            x, cost = advance_walk(x, up)
            return x, (cost, jnp.where(up, p, 1 - p))

        costs, probabilities = jax.lax.scan(step, 0.0, path)[1]
        return costs.sum() * probabilities.prod()

    return jax.vmap(weigh_path)(BITS).sum()


def test_a_scan_is_right_to_second_order():
    assert_right_to_second_order(walk, compute_exact_walk, 0.3)


def test_the_samples_and_the_value_are_those_of_score():
    graphs = [gd.trace(walk, estimators=x)(0.3, KEY) for x in (None, gd.Score())]
    for name in graphs[0]:
        np.testing.assert_array_equal(*(graph[name].value for graph in graphs))
    assert gd.expectation(walk)(0.3, KEY) == gd.expectation(walk, estimators=gd.Score())(0.3, KEY)


def test_a_coefficient_that_reads_its_own_sample_is_visibly_biased(monkeypatch):
    def program(theta):
        gd.cost("c", gd.sample("z", gd.Bernoulli(probs=theta), gd.MuProp()))

    def read_own_sample(costs, controls):
        return 1.0 * (((costs - controls) ** 2).sum(1) < (costs**2).sum(1))

    def check():
        gradient = jax.grad(gd.expectation(program))
        assert_unbiased(lambda key: gradient(0.3, key=key), 1.0, draws=20_000)

    check()
    monkeypatch.setattr(method, "compute_coefficients", read_own_sample)
    with pytest.raises(AssertionError, match="is not"):
        check()


def thin_counts(theta, key):
    """The second sampler has no learned parameter, so it is not a site."""
    keys = jax.random.split(key)
    survivors = jax.random.binomial(keys[1], jax.random.poisson(keys[0], theta**2), 0.5)
    return survivors**2


def test_counts_are_right_to_second_order():
    assert_right_to_second_order(thin_counts, lambda theta: theta**2 / 2 + theta**4 / 4, 3.0, draws=20_000)


@pytest.mark.parametrize(
    ("make_distribution", "mean"),
    [
        (lambda x: gd.Binomial(20, x), lambda x: 20 * x),
        (gd.Geometric, lambda x: 1 / x),
        (lambda x: numpyro.distributions.Poisson(x**2), lambda x: x**2),
    ],
)
def test_a_linear_cost_has_an_exact_gradient_unless_the_other_samples_tie(make_distribution, mean):
    def program(theta):
        gd.cost("c", gd.sample("n", make_distribution(jnp.full(50, theta))) @ jnp.linspace(1, 2, 50))

    np.testing.assert_allclose(jax.grad(gd.expectation(program))(0.4, key=KEY), 75 * jax.grad(mean)(0.4), rtol=1e-3)


TABLE = jnp.array([0.0, 3.0, -1.0])
READERS = {
    "index": lambda z: TABLE[z],
    "scalar index": lambda z: jnp.stack([TABLE[z[i]] for i in range(8)]),
    "one_hot": lambda z: jax.nn.one_hot(z, 3) @ TABLE,
    "where": lambda z: jnp.where(z == 1, 3.0, jnp.where(z > 1, -1.0, 0.0)),
    "select_n": lambda z: jax.lax.select_n(z, *(jnp.full(8, x) for x in TABLE)),
}


@pytest.mark.parametrize("name", READERS)
def test_a_class_that_is_an_index_has_an_exact_gradient(name):
    def program(logits, key):
        return READERS[name](jax.random.categorical(key, logits, shape=(8,))) @ jnp.linspace(1, 2, 8)

    logits = jnp.array([0.1, 0.4, -0.3])
    exact = jax.grad(lambda logits: 12 * jax.nn.softmax(logits) @ TABLE)(logits)
    np.testing.assert_allclose(jax.grad(gd.expectation(program))(logits, KEY), exact, rtol=1e-3)


def spread_infection(theta, key):
    """Boolean agents, an integer total, and a hand-written sample that has no learned parameter."""

    def step(is_infected, key):
        keys = jax.random.split(key)
        is_exposed = jax.random.uniform(keys[0], (200,)) < theta * is_infected.mean()
        is_infected = (is_infected & ~(jax.random.uniform(keys[1], (200,)) < 0.1)) | is_exposed
        return is_infected, is_infected.sum()

    return jax.lax.scan(step, jnp.arange(200) < 40, jax.random.split(key, 10))[1].mean()


def shift_by_noise(theta, key):
    keys = jax.random.split(key)
    return jnp.tanh((jax.random.poisson(keys[0], theta) + 30 * jax.random.normal(keys[1])) / 500)


@pytest.mark.parametrize(("program", "theta"), [(spread_infection, 0.3), (shift_by_noise, 100.0), (thin_counts, 30.0)])
def test_the_variance_is_a_small_share_of_that_of_score(program, theta):
    assert measure_variance(program, theta, draws=300) < measure_variance(program, theta, gd.Score(), draws=300) / 3


@pytest.mark.parametrize("remove", [lambda a, b: a & ~b, lambda a, b: a ^ b, lambda a, b: ~(~a | b)])
def test_agents_that_leave_a_state_are_not_independent_of_those_in_it(remove):
    def program(p, key):
        def step(is_susceptible, key):
            return remove(is_susceptible, is_susceptible & jax.random.bernoulli(key, p, (1000,))), None

        return jax.lax.scan(step, jnp.ones(1000, bool), jax.random.split(key, 3))[0].mean() ** 2

    exact = jax.grad(lambda p: (1 - p) ** 6 + (1 - p) ** 3 * (1 - (1 - p) ** 3) / 1000)(0.3)
    gradient = jax.grad(gd.expectation(program))
    assert_unbiased(lambda key: gradient(0.3, key), exact, draws=50)  # `Score` would need over 5,000


def decode_bits(z):
    return (jnp.tanh(z @ WEIGHTS) ** 2).sum(-1) + z.sum(-1)


def read_with_network(theta):
    with gd.plate("data", jnp.array([1.0, 0.5])) as x:
        gd.cost("c", decode_bits(gd.sample("z", gd.Bernoulli(probs=jnp.full(8, x * theta**2)))))


def compute_exact_network(theta):
    def weigh_row(x):
        return jnp.where(BITS, x * theta**2, 1 - x * theta**2).prod(-1) @ decode_bits(BITS)

    return (weigh_row(1.0) + weigh_row(0.5)) / 2


def test_the_term_of_flip_is_right_to_second_order_and_lowers_the_variance():
    assert list_notes(read_with_network, 0.7) == [
        "Site 'z' uses Score with Flip's term, because a network reads its many variables."
    ]
    assert_right_to_second_order(read_with_network, compute_exact_network, 0.7, draws=100_000)
    assert measure_variance(read_with_network, 0.7) < measure_variance(read_with_network, 0.7, gd.Score()) / 10


def test_a_sample_that_a_mask_hides_is_right_to_second_order():
    def run_agents(theta, draw):
        """Each of two agents is infected at most once, and faster once the other is."""
        is_susceptible, total = jnp.ones(2, bool), 0.0
        for index in range(4):
            is_infected = is_susceptible & draw(index, jax.nn.sigmoid(theta + total / 4 - jnp.arange(2)))
            is_susceptible &= ~is_infected
            total += (~is_susceptible).sum()
        return total

    def weigh_path(theta, path):
        factors = []

        def draw(index, p):
            factors.append(jnp.where(path[index], p, 1 - p).prod())
            return path[index]

        return run_agents(theta, draw) * jnp.stack(factors).prod()

    def program(theta, key):
        return run_agents(theta, lambda index, p: jax.random.bernoulli(jax.random.fold_in(key, index), p))

    paths = BITS.reshape(-1, 4, 2) > 0
    assert_right_to_second_order(program, lambda theta: jax.vmap(weigh_path, (None, 0))(theta, paths).sum(), 0.5)


def test_a_mean_run_that_is_not_finite_gives_the_gradient_of_score():
    def program(theta):
        z = gd.sample("z", gd.Bernoulli(logits=jnp.full(8, theta)))
        gd.cost("c", jnp.log(jnp.abs(z - 0.5)).sum() + jnp.where(z > 2, jnp.sqrt(z - 0.5), z).sum())

    default, score = (jax.grad(gd.expectation(program, estimators=x))(0.0, key=KEY) for x in (None, gd.Score()))
    assert np.isfinite(default) and default == score


def test_a_black_box_is_called_only_on_samples():
    received = []

    @functools.partial(gd.blackbox, result=jax.ShapeDtypeStruct((), jnp.float32))
    def reward(z):
        received.append(np.asarray(z))
        return np.float32(np.sum(z))

    def program(theta):
        gd.cost("c", reward(gd.sample("z", gd.Bernoulli(logits=jnp.full(8, theta)))))

    jax.grad(gd.expectation(program))(0.0, key=KEY).block_until_ready()
    assert len(received) == 4 and set(np.ravel(received)) == {0, 1}
    assert list_notes(program, 0.0) == [
        "Site 'z' uses Score with no control variate, because a cost depends on a black box."
    ]


def test_explain_gives_the_selection_and_its_reason():
    def program(theta):
        x = gd.sample("x", gd.Normal(theta, 1.0))
        gd.cost("c", gd.sample("n", gd.Poisson(jnp.exp(x))))
        gd.cond(gd.sample("b", gd.Bernoulli(logits=theta)) > 0, lambda: gd.cost("d", 1.0), lambda: None)

    assert list_notes(program, 0.0) == [
        "Site 'x' uses Pathwise, because it is reparameterized.",
        "Site 'n' uses Score with MuProp's control variate, because a cost has a derivative by its mean.",
        "Site 'b' uses Score with no control variate, because a cost depends on a branch, loop or weight that a sample "
        "decides.",
    ]
    assert_right_to_second_order(program, lambda theta: jnp.exp(theta + 0.5) + jax.nn.sigmoid(theta), 0.0)


def test_muprop_needs_three_samples():
    with pytest.raises(gd.EstimatorError, match="MuProp's k"):
        gd.MuProp(k=2)


def iterate_chaotic_map(model, key):
    def step(x, key):
        x = jnp.sin(9 * x + jax.random.bernoulli(key, jax.nn.sigmoid(model["logit"])))
        return x, x

    return jax.lax.scan(step, 0.3, jax.random.split(key, 16))[1].sum()


@pytest.mark.parametrize(
    ("program", "is_helpful"), [(iterate_chaotic_map, False), (lambda model, key: walk(model["logit"], key), True)]
)
def test_a_trainer_skips_a_control_variate_that_does_not_help_and_resumes_exactly(program, is_helpful, tmp_path):
    def train(steps, directory):
        trainer = gd.Trainer(program, {"logit": jnp.zeros(())}, optax.sgd(1e-3), directory=directory)
        trainer.fit(steps=steps)
        return trainer

    whole = train(30, None)
    assert (whole._setup.state["control_variate.skipped_count"].value == 0) == is_helpful
    train(20, tmp_path)
    assert train(30, tmp_path).model["logit"] == whole.model["logit"]


def test_compare_includes_the_default():
    table = gd.compare(walk, 0.3, key=KEY, estimators={"bernoulli*": [None, gd.Score()]}, draws=200, progress=False)
    variances = {row.name: row.variance for row in table.rows}
    assert variances["the default"] < variances["Score()"] / 5
