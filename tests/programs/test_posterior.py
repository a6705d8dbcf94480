import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.special import log_softmax, softmax

import gradice as gd
from tests.helpers import KEY, sample_bernoulli, sigmoid, sigmoid_derivative
from tests.statistics import assert_unbiased


def mixture(logit, xs, mask=None):
    with gd.marginalize("mixture"), gd.plate("data", xs, mask=mask) as x:
        gd.observe("x", gd.Normal(2 * sample_bernoulli("z", logit) - 1, 1.0), x)


def test_the_posterior_of_a_mixture_and_its_derivative():
    xs, mask = jnp.array([0.5, -2.0, jnp.nan]), jnp.array([True, True, False])
    result, tangent = jax.jvp(lambda logit: gd.posterior(mixture)(logit, xs, mask, key=KEY), [0.0], [1.0])
    np.testing.assert_allclose(result.marginals["z"], [[0.2689, 0.7311], [sigmoid(4), sigmoid(-4)], [0, 0]], atol=1e-4)
    np.testing.assert_allclose(
        tangent.marginals["z"][:, 1], [sigmoid_derivative(1), sigmoid_derivative(4), 0], atol=1e-6
    )
    np.testing.assert_array_equal(result.mode["z"], [1, 0, 0])


def chain(transition, evidence):
    with gd.marginalize("chain"):

        def step(z, row):
            z = gd.sample("z", gd.Categorical(logits=transition[z]))
            gd.cost("evidence", -row[z])
            return z, None

        gd.scan(step, gd.sample("first", gd.Categorical(logits=jnp.zeros(2))), evidence)


def test_samples_follow_the_joint_distribution():
    transition, evidence = np.array([[1.0, 0.0], [-1.0, 0.5]]), np.array([[0.3, 0.0], [0.0, 0.2], [0.0, -0.4]])
    paths = np.array(list(itertools.product(range(2), repeat=4)))
    logs = (log_softmax(transition, 1)[paths[:, :-1], paths[:, 1:]] + evidence[np.arange(3), paths[:, 1:]]).sum(1)
    result = gd.posterior(chain)(transition, evidence, key=KEY)

    def which(key):
        draws = result.sample(key)
        return (jnp.append(draws["first"], draws["z"]) == paths).all(1).astype(float)

    assert_unbiased(which, softmax(logs))


def test_the_mode_is_one_path_even_where_paths_tie():
    result = gd.posterior(chain)(jnp.array([[-jnp.inf, 0.0], [0.0, -jnp.inf]]), jnp.zeros((3, 2)), key=KEY)
    np.testing.assert_allclose(result.marginals["z"], 0.5, rtol=1e-6)
    assert (np.abs(np.diff(np.append(result.mode["first"], result.mode["z"]))) == 1).all()


def test_batches_observations_and_branches():
    def program(labels):
        with gd.plate("data", labels) as label, gd.marginalize("block"):
            y = gd.observe("y", gd.Categorical(logits=jnp.array([0.0, 1.0])), label, where=label >= 0)
            draw = lambda logits: gd.sample("w", gd.OneHot(logits=logits))  # noqa: E731
            gd.cond(y, lambda: draw(3 * jnp.eye(2)), lambda: draw(-3 * jnp.eye(2)))

    result = gd.posterior(program)(jnp.array([0, -1]), key=KEY)
    ones = np.array([0, sigmoid(1)])
    np.testing.assert_allclose(result.marginals["y"][:, 1], ones, rtol=1e-6)
    np.testing.assert_allclose(result.marginals["w"][:, 1, 1], ones * sigmoid(3) + (1 - ones) * sigmoid(-3), rtol=1e-5)
    np.testing.assert_array_equal(result.mode["w"], [1 - np.eye(2), np.eye(2)])


def test_impossible_data_has_no_marginals():
    result = gd.posterior(chain)(jnp.zeros((2, 2)), jnp.full((1, 2), -jnp.inf), key=KEY)
    assert np.isnan(result.marginals["z"]).all()


def test_a_failed_check_is_an_error():
    with pytest.raises(gd.GradiceError, match="Site 'z': its logits hold NaN"):
        gd.posterior(mixture)(jnp.nan, jnp.zeros(1), key=KEY)


def test_a_program_without_a_block_is_rejected():
    with pytest.raises(gd.GradiceError, match=r"no site in a gd.marginalize block"):
        gd.posterior(lambda: gd.cost("c", sample_bernoulli("z", 0.0)))(key=KEY)


def padded_chain(xs, length, padding):
    transition = jnp.log(jnp.array([[0.95, 0.05], [0.4, 0.6]]))

    def step(logits, inputs):
        t, x = inputs
        state = gd.sample("state", gd.Categorical(logits=logits))
        emission = gd.Normal(2.0 * state - 1, 1.0)
        if padding == "where":
            gd.observe("x", emission, x, where=t < length)
        elif padding == "weight":
            gd.cost("x", -emission.log_prob(x), weight=t < length)
        else:
            gd.cond(t < length, lambda: gd.cost("x", -emission.log_prob(x)), lambda: None)
        return transition[state], None

    with gd.marginalize("chain"):
        gd.scan(step, jnp.zeros(2), (jnp.arange(len(xs)), xs))


@pytest.mark.parametrize("padding", ["where", "weight", "cond"])
def test_padding_does_not_change_the_mode(padding):
    xs = jnp.array([1.0, 0.5, 0, 0, 0, 0, 0, 0])
    assert gd.posterior(padded_chain)(xs[:3], 3, padding, key=KEY).mode["state"].tolist() == [1, 1, 1]
    assert gd.posterior(padded_chain)(xs, 3, padding, key=KEY).mode["state"].tolist() == [1] * 8


@pytest.mark.parametrize(("is_observed", "expected"), [(False, 0), (True, 1)])
def test_a_child_changes_the_mode_only_if_a_cost_depends_on_it(is_observed, expected):
    def program(is_observed):
        with gd.marginalize("block"):
            z = gd.sample("z", gd.Bernoulli(probs=0.45))
            y = gd.sample("y", gd.Bernoulli(probs=0.5 + 0.45 * z))
            gd.cost("evidence", 0.01 * y, weight=is_observed)

    assert gd.posterior(program)(jnp.array(is_observed), key=KEY).mode["z"] == expected


def test_a_site_in_an_untaken_branch_does_not_change_the_mode():
    def program():
        with gd.marginalize("block"):
            z = gd.sample("z", gd.Bernoulli(probs=0.45))
            draw = lambda: gd.sample("y", gd.Categorical(probs=jnp.array([0.9, 0.05, 0.05])))  # noqa: E731
            gd.cost("evidence", 0.01 * gd.cond(z > 0, draw, lambda: jnp.int32(0)))

    assert gd.posterior(program)(key=KEY).mode["z"] == 0  # with the probability 0.55, against 0.45 · 0.9
