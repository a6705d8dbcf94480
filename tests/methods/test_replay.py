import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradice as gd
from tests.engine.listings import collect_programs
from tests.helpers import KEY
from tests.statistics import assert_unbiased

XS = np.array([0.5, -1.0, 2.0, 1.5], np.float32)


def bernoulli_program(logit, estimator=None):
    gd.cost("c", gd.sample("z", gd.Bernoulli(logits=logit), estimator))


def walk(weights, xs, simulate=lambda state, action: jnp.sin(state) + action, baseline="auto"):
    """A policy without memory, with noise of each kind."""
    with gd.plate("rows", xs) as x:
        noise = gd.sample("noise", gd.Normal(weights[1], 1.0)) * jax.random.uniform(gd.key())
        gd.cost("noise cost", noise**2)

        def step(state, _):
            action = gd.sample("action", gd.Bernoulli(logits=weights[0] * state), gd.Score(k=2, baseline=baseline))
            gd.cost("c", (state := simulate(state, action)) ** 2)
            return state, None

        gd.scan(step, x.astype(float), None, length=3, discount=0.9)


WEIGHTS = np.array([0.4, 0.2], np.float32)


def test_a_bernoulli_variable_recorded_at_one_logit_is_right_at_another():
    record, replay = gd.record(bernoulli_program), jax.value_and_grad(gd.replay(bernoulli_program))
    assert_unbiased(lambda key: replay(0.3, record=record(0.0, key=key)), (0.574443, 0.244458))


def test_a_critic_stays_unbiased_to_second_order():
    def program(logit):
        def step(count, _):
            estimator = gd.Score(k=1, baseline=gd.Learned(2 + count, weight=0))
            return count + gd.sample("z", gd.Bernoulli(logits=logit - count), estimator), None

        gd.cost("c", gd.scan(step, jnp.zeros(()), None, length=2)[0] ** 2)

    def exact(logit):
        p, q = jax.nn.sigmoid(logit), jax.nn.sigmoid(logit - 1)
        return 4 * p * q + p * (1 - q) + (1 - p) * p

    def orders(f, **kwargs):
        return [g(0.5, **kwargs) for g in (f, jax.grad(f), jax.grad(jax.grad(f)))]

    record, replay = gd.record(program), gd.replay(program)
    assert_unbiased(lambda key: orders(replay, record=record(-0.5, key=key)), jax.jit(lambda: orders(exact))())


@pytest.fixture(scope="module")
def recorded():
    return gd.record(walk)(WEIGHTS, XS, key=KEY)


def test_at_the_recorded_weights_it_is_the_expectation(recorded):
    (value, aux), gradient = jax.jit(jax.value_and_grad(gd.replay(walk, has_aux=True), has_aux=True))(
        WEIGHTS, XS, record=recorded
    )
    fresh = jax.jit(jax.value_and_grad(gd.expectation(walk)))(WEIGHTS, XS, key=KEY)
    assert_allclose([value, *gradient], [fresh[0], *fresh[1]], rtol=1e-5)
    assert_allclose(sum(recorded.aux.costs.values()), value, rtol=1e-6)
    assert_allclose(
        [aux.metrics[f"action/{name}"] for name in ("ess", "clipped", "log_ratio", "kl")], [24, 0, 0, 0], atol=1e-5
    )
    assert recorded.values["action"].shape == recorded.log_probs["action"].shape == (4, 2, 3)
    assert recorded.values["noise"].shape == (4,) and recorded.size == 4
    assert_allclose(recorded.baselines["action"], recorded.returns["action"][:, ::-1], rtol=1e-5)


def test_minibatches_average_to_the_whole_with_the_same_noise(recorded):
    def fixed(weights):  # a plate that no argument sizes
        walk(weights, 4)

    @jax.jit
    def gradients(order):
        moved, own = WEIGHTS + 0.3, gd.record(fixed)(WEIGHTS, key=KEY)
        with_batch, without = jax.grad(gd.replay(walk)), jax.grad(gd.replay(fixed))
        halves, xs = order.reshape(2, 2), jnp.asarray(XS)
        return (
            with_batch(moved, xs, record=recorded),
            jax.lax.map(lambda rows: with_batch(moved, xs[rows], record=recorded.take(rows)), halves).mean(0),
            jax.lax.map(lambda rows: with_batch(moved, xs, record=recorded.take(rows)), halves).mean(0),
            without(moved, record=own.take(order)),
            jax.lax.map(lambda rows: without(moved, record=own.take(rows)), halves).mean(0),
        )

    whole, sliced, unsliced, shuffled, parts = gradients(jnp.array([3, 0, 2, 1]))
    assert_allclose([sliced, unsliced, parts], [whole, whole, shuffled], rtol=1e-5)


def test_other_rows_of_the_batch_fail_a_runtime_check(recorded):
    loss, aux = gd.replay(walk, has_aux=True)(WEIGHTS, XS[:2], record=recorded.take(slice(2, 4)))
    assert np.isnan(loss) and ["not those of the record" in m for m, flag in aux.faults.items() if flag] == [True]


def test_a_replay_calls_no_black_box_and_has_no_loop():
    calls = []
    box = gd.blackbox(lambda state, action: calls.append(1) or np.sin(state) + action)

    def program(weights, xs):
        walk(weights, xs, box)

    record = jax.block_until_ready(gd.record(program)(WEIGHTS, XS, key=KEY))
    assert len(calls) == 24
    assert np.isfinite(gd.replay(program)(WEIGHTS + 1, XS, record=record)) and len(calls) == 24
    for simulated in program, walk:
        listing = str(collect_programs(simulated, WEIGHTS, XS, replay=True)["schedule"])
        assert "loop" not in listing and "sin" not in listing and "callback" not in listing


def test_variables_are_written_by_the_record_alone():
    class Agent(gd.Module):
        def __init__(self):
            self.logit, self.place = gd.TrainVar(jnp.zeros(())), gd.StateVar(jnp.arange(3.0))
            self.average = gd.MovingAverage(0.5)

    def program(agent):
        with gd.plate("envs", agent.place.value) as place:
            policy = gd.Bernoulli(logits=agent.logit * place)
            place = place + 1 + gd.sample("move", policy, gd.Score(k=1, baseline=agent.average))
            gd.cost("c", place)
        agent.place.assign(gd.gather(place, "envs"))

    agent = Agent()
    record = gd.record(program)(agent, key=KEY)
    place, mass = np.arange(3) + 1 + np.asarray(record.values["move"]), float(agent.average.mass.value)
    assert_allclose(gd.replay(program)(agent, record=record.take([2, 0])), place[[2, 0]].mean())
    assert_allclose(agent.place.value, place)
    assert mass == agent.average.mass.value == 0.5


def test_a_record_can_be_saved(recorded, tmp_path):
    gd.save(tmp_path / "record", recorded)
    loaded = gd.load(tmp_path / "record", jax.eval_shape(gd.record(walk), WEIGHTS, XS, key=KEY))
    replay = gd.replay(walk)
    assert replay(WEIGHTS + 1, XS, record=loaded) == replay(WEIGHTS + 1, XS, record=recorded)


def _blackbox_on_the_model(logit):
    gd.cost("c", gd.blackbox(float)(jax.lax.stop_gradient(logit)))


def _branch_on_the_model(logit):
    gd.cond(logit > 0, bernoulli_program, lambda _: None, logit)


@pytest.mark.parametrize(
    ("program", "message"),
    [
        *(
            (lambda x, e=e: bernoulli_program(x, e), f"'z' uses {type(e).__name__}, which cannot")
            for e in (gd.DisARM(), gd.Flip(), gd.REBAR())
        ),
        (_blackbox_on_the_model, r"blackbox\(float\) change with the model"),
        (_branch_on_the_model, "'z' is in a branch or loop whose condition changes"),
        (lambda x: gd.cost("outer", gd.expectation(bernoulli_program)(x)), "inside this program"),
    ],
)
def test_what_cannot_be_replayed_is_rejected_when_recording(program, message):
    with pytest.raises(gd.EstimatorError, match=message):
        jax.eval_shape(gd.record(program), 0.0, key=KEY)


def test_a_record_that_does_not_fit_is_rejected(recorded):
    def replay(program, *args, record=recorded, **options):
        return jax.eval_shape(lambda: gd.replay(program, **options)(*args, record=record))

    with pytest.raises(gd.ArgumentError, match="program has the site 'z'"):
        replay(bernoulli_program, 0.0)
    with pytest.raises(gd.ArgumentError, match=r"'action' draws .* samples\[3\]"):
        replay(walk, WEIGHTS, XS, estimators={"action": gd.Score(k=3)})
    with pytest.raises(gd.ArgumentError, match="baseline None, but its advantages were recorded with 'auto'"):
        replay(walk, WEIGHTS, XS, estimators={"action": gd.PPO(k=2, baseline=None)})
    with pytest.raises(gd.PlateError, match="has 3 rows, but the record has 4 at site 'noise'"):
        replay(walk, WEIGHTS, XS[:3])
    with pytest.raises(gd.ArgumentError, match="needs record="):
        replay(walk, WEIGHTS, XS, record=None)
    with pytest.raises(gd.EstimatorError, match="Only the first argument"):
        jax.eval_shape(jax.grad(lambda xs: gd.replay(walk)(WEIGHTS, xs, record=recorded)), XS)
    for rows in [4], [], XS > 0:
        with pytest.raises(gd.ArgumentError, match="take"):
            recorded.take(rows)


def test_a_part_of_the_rows_is_rejected_if_a_sample_depended_on_all_of_them():
    def program(logit, xs):
        with gd.plate("rows", xs):
            bernoulli_program(logit + gd.average(gd.sample("first", gd.Bernoulli(logits=logit)), "rows"))

    with pytest.raises(gd.PlateError, match="'first' in all rows"):
        jax.eval_shape(
            lambda: gd.replay(program)(0.0, XS[:2], record=gd.record(program)(0.0, XS, key=KEY).take([0, 1]))
        )


def test_a_row_that_the_new_weights_unmask_fails_a_runtime_check():
    def program(logit, xs):
        with gd.plate("rows", xs, mask=logit + xs > 0) as x:
            bernoulli_program(logit * x)

    record, replay = jax.jit(gd.record(program))(0.0, XS, key=KEY), jax.jit(gd.replay(program, has_aux=True))
    assert np.isfinite(replay(-0.7, XS, record=record)[0])  # fewer rows
    loss, aux = replay(1.2, XS, record=record)
    assert np.isnan(loss)
    assert [message for message, flag in aux.faults.items() if flag and "had no weight in the record" in message]
