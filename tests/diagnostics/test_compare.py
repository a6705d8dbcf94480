from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from matplotlib.figure import Figure

import gradice as gd
from gradice.methods.catalog import list_applicable

KEY = jax.random.key(0)
NAME = "<b>[red]$\\z$\x1b"


def cube(logit):
    gd.cost("cost", (gd.sample(NAME, gd.Bernoulli(logits=logit)) + 1) ** 3)


@pytest.fixture(scope="module")
def comparison():
    candidates = [gd.Pathwise(), gd.StraightThrough(), gd.Score(k=1), gd.Enumerate()]
    return gd.compare(cube, -1.0, key=KEY, estimators={NAME: candidates})


def test_rows_hold_bias_variance_and_time(comparison):
    exact, score, straight, pathwise = comparison
    p = float(jax.nn.sigmoid(-1.0))
    assert comparison.best == {NAME: exact.estimator}
    assert (exact.name, exact.variance, exact.unbiased) == ("Enumerate()", 0, True)
    assert (score.name, score.unbiased) == ("Score(k=1)", True)
    np.testing.assert_allclose(score.variance, p * (1 - p) * (8 * (1 - p) + p) ** 2, rtol=0.05)
    assert score.variance_seconds == score.variance * score.seconds
    assert (straight.unbiased, straight.bias_seen) == (False, True)
    np.testing.assert_allclose(straight.bias, 1 - (3 + 9 * p) / 7, rtol=0.15)
    assert pathwise.variance is None
    assert "Bernoulli" in pathwise.reason


def test_names_stay_text(comparison):
    assert "<b>[red]$\\z$\\x1b" in repr(comparison)
    assert "best" in repr(comparison)
    assert "&lt;b&gt;" in comparison._repr_html_()
    assert "<b>" not in comparison._repr_html_()


def test_the_plot_has_a_point_for_each_measured_row(comparison):
    assert len(comparison.plot(Figure().subplots()).collections) == 3


def test_by_default_the_programs_own_and_all_that_apply_are_tried_and_a_biased_one_loses():
    def program(loc):
        z = gd.sample("z", gd.Normal(loc, 1.0), gd.Pathwise(k=2))
        gd.cost("cost", z + 3 * jax.lax.stop_gradient(1.0 * (z > 0)))

    result = gd.compare(program, 0.0, key=KEY, draws=1000)
    assert {repr(row.estimator) for row in result} == set(
        map(repr, [gd.Pathwise(k=2), *list_applicable(gd.Normal(0.0, 1.0))])
    )
    assert all(row.bias_seen == isinstance(row.estimator, gd.Pathwise) for row in result)
    assert not isinstance(result.best["z"], gd.Pathwise)


def test_several_sites_are_chosen_in_turn():
    def program(logits):
        a = gd.sample("a", gd.Bernoulli(logits=logits[0]), gd.GumbelSoftmax(1.0))
        b = gd.sample("b", gd.Bernoulli(logits=logits[1] + a), gd.Score(k=2))
        gd.cost("cost", (a + b - 0.4) ** 4)

    logits = jnp.array([0.3, -0.5])
    candidates = {"b": [gd.Score(k=3)], "a": [gd.Score(k=8)]}
    result = gd.compare(program, logits, key=KEY, estimators=candidates, draws=1000)
    assert [(row.site, row.unbiased) for row in result] == [("b", True), ("a", True)]  # a's bias is not b's
    assert result.best["a"].plate == "a/samples"  # "samples" has b's size
    assert jax.eval_shape(gd.expectation(program, estimators=result.best), logits, key=KEY).shape == ()


def test_the_programs_own_critic_competes_and_other_leaves_may_be_static(monkeypatch, capsys):
    def program(params):
        critic = gd.Score(k=1, baseline=gd.Learned(params["critic"]))
        gd.cost("cost", params["act"](gd.sample(NAME, gd.Bernoulli(logits=params["logit"]), critic)))

    monkeypatch.setattr("gradice.diagnostics.compare.list_applicable", lambda _: [])
    monkeypatch.setenv("FORCE_COLOR", "1")  # which makes rich draw the progress bar
    monkeypatch.setenv("TERM", "xterm")
    (row,) = result = gd.compare(program, {"logit": 0.0, "critic": 0.5, "act": jnp.abs}, key=KEY, draws=50)
    assert (row.name, row.estimator, row.unbiased, result.best) == ("the program's Score", None, True, {})
    assert row.variance < 1e-12  # only with the critic's real value
    assert "<b>[red]" in capsys.readouterr().err


def test_a_site_with_no_unbiased_candidate_is_left_out_of_best():
    result = gd.compare(cube, 0.0, key=KEY, estimators={"*": gd.Pathwise()})
    assert result.best == {}
    assert "No unbiased choice for: *" in repr(result)


@pytest.mark.parametrize(
    ("estimators", "message"),
    [
        ([gd.Score()], "must map"),
        ({"y": [gd.Score()]}, "'y'"),
        ({"*": []}, "no candidates"),
        ({"*": [gd.Score]}, "Call"),
    ],
)
def test_bad_arguments(estimators, message):
    with pytest.raises(gd.GradiceError, match=message):
        gd.compare(cube, 0.0, key=KEY, estimators=estimators)


def test_a_program_without_sites():
    with pytest.raises(gd.ArgumentError, match=r"no gd\.sample"):
        gd.compare(lambda x: gd.cost("cost", x), 0.0, key=KEY)


def test_a_bias_from_few_samples_is_an_interval_or_unresolved():
    def program(logit):
        gd.cost("cost", gd.sample("z", gd.Bernoulli(logits=logit)))

    # At a temperature of 1, the mean of σ(θ + Logistic) has the gradient 1/6 at 0, where the truth is 1/4.
    few, many = (
        gd.compare(program, 0.0, key=KEY, estimators={"z": gd.GumbelSoftmax(1.0)}, draws=draws) for draws in (4, 200)
    )
    assert "unresolved" in repr(few)
    least, most = many.rows[0].bias_interval
    assert 0.2 < least < 1 / 3 < most < 0.45
    assert f"{least:.0%} to {most:.0%}" in repr(many)


@pytest.fixture
def clock(monkeypatch):
    """A clock on which each gradient of a row takes a tenth of a second, and nothing else takes any time."""
    clock = SimpleNamespace(now=0.0)

    def tick():
        clock.now += 0.05
        return clock.now

    monkeypatch.setattr("gradice.diagnostics.compare.time", SimpleNamespace(perf_counter=tick))
    monkeypatch.setattr("gradice.diagnostics.budget.time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_rows_share_the_seconds(clock):
    result = gd.compare(cube, 0.0, key=KEY, estimators={NAME: [gd.Score(k=1), gd.Score(k=2)]}, seconds=10)
    assert clock.now == pytest.approx(10, abs=0.2)
    assert [row.draws for row in result] == pytest.approx([50, 50], abs=2)


def test_candidates_that_do_not_fit_the_seconds_say_so_once(clock):
    result = gd.compare(cube, 0.0, key=KEY, estimators={NAME: [gd.Score(k=k) for k in (1, 2, 3)]}, seconds=0.15)
    assert clock.now < 0.3
    assert ["too slow" in row.reason for row in result] == [True, False, False]
    assert repr(result).count("not tried") == 1


def test_a_rejection_is_reported_once():
    def program(logit):
        gd.cost("cost", 1.0 * (gd.sample("z", gd.Bernoulli(logits=logit)) > 0.5))

    result = gd.compare(program, 0.0, key=KEY, estimators={"z": [gd.StraightThrough(), gd.ReinMax()]})
    assert all("discontinuous operation" in row.reason for row in result)
    assert (repr(result).count("Cost 'cost'"), repr(result).count("As for StraightThrough()")) == (1, 1)


@pytest.mark.parametrize("seconds", [0, -1.0, float("nan"), "60", True])
def test_bad_seconds(seconds):
    with pytest.raises(gd.ArgumentError, match="seconds must be"):
        gd.compare(cube, 0.0, key=KEY, seconds=seconds)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "reference", "biased"),
    [
        (lambda x: gd.Subset(logits=x, size=2), "enumeration", gd.StraightThrough()),
        (lambda x: gd.Ranking(logits=x), "enumeration", gd.Score(k=4, baseline=gd.Standardized())),
        (lambda x: gd.Argmax(lambda scores: (scores > 0).astype(float), x), "score", gd.IMLE()),
    ],
    ids=["Subset", "Ranking", "Argmax"],
)
def test_structured_sites_are_checked_and_compared(family, reference, biased):
    def program(logits):
        gd.cost("c", 3 * jnp.cos(gd.sample("z", family(logits)) @ jnp.array([2.0, -1.0, 0.5])))

    logits, key, unbiased = jnp.array([0.5, -0.3, 0.1]), jax.random.key(0), gd.Score(k=4)
    result = gd.check(program, logits, key=key, draws=4000)
    assert result.unbiased and result.reference == reference
    first, second = gd.compare(program, logits, key=key, draws=500, estimators={"z": [biased, unbiased]})
    assert first.estimator is unbiased and first.unbiased and second.bias_seen
