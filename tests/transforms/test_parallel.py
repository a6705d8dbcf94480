import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from tests.variables.models import Holder, Scale

BATCH = np.arange(8, dtype=np.float32)


def test_each_device_gets_a_part_and_writes_are_reduced():
    model, largest = Scale(), gd.StateVar(0.0)

    @gd.parallel
    def run(model, x, shift):
        largest.assign(x.max())
        return model(x) + shift, x.sum()

    for calls in (1, 2):
        y, sums = run(model, BATCH, 1.0)
        assert (y.tolist(), sums.tolist()) == ((2 * BATCH + 1).tolist(), [1, 5, 9, 13])
        assert (model.calls.value, largest.value) == (calls, 4)
    assert len(y.sharding.device_set) == 4


def test_axes_devices_and_reduce():
    run = gd.parallel(lambda x, y: x.sum(1) + y, (-1, None), reduce=lambda x: x.sum(0), devices=jax.devices()[:2])
    assert run(BATCH.reshape(2, 4), np.ones(2)).tolist() == [8, 24]


def test_gradients_inside_are_local_and_outside_are_summed():
    def loss(model, x):
        return model(x).sum()

    model = Scale()
    assert gd.parallel(gd.grad(loss))(model, BATCH).weight.tolist() == [1, 5, 9, 13]
    assert gd.grad(gd.parallel(loss, reduce=jnp.sum))(model, BATCH).weight == 28
    assert model.calls.value == 2


def test_an_expectation_runs_inside():
    def program(model, batch):
        with gd.plate("data", batch) as x:
            gd.cost("count", gd.sample("z", gd.Bernoulli(logits=model(x)), gd.Enumerate()))

    model, p = Scale(0.25), 1 / (1 + np.exp(-0.25 * BATCH))
    grads = gd.parallel(gd.grad(gd.expectation(program)), reduce=jnp.mean)(model, BATCH)
    assert float(grads.weight) == pytest.approx(np.mean(BATCH * p * (1 - p)), rel=1e-5)
    assert model.calls.value == 1


def test_data_parallel_training_matches_one_device():
    def train(transform, average):
        model = Scale()
        optimizer = gd.Optimizer(model, optax.sgd(0.01, momentum=0.9))
        step = transform(lambda x: optimizer.update(average(gd.grad(lambda m: (m(x) ** 2).mean())(model))))
        for _ in range(3):
            step(BATCH)
        return float(model.weight)

    expected = train(gd.jit, lambda grads: grads)
    assert train(gd.parallel, lambda grads: jax.lax.pmean(grads, "device")) == pytest.approx(expected, rel=1e-5)


def test_devices_have_their_own_streams_and_the_default_one_is_pinned_to_none():
    sample = gd.parallel(lambda: jax.random.key_data(gd.key()))
    assert len(np.unique([sample(), sample()])) == 16
    assert not gd.key().committed


def test_it_nests_with_the_other_transforms():
    model = Scale()
    inner = gd.parallel(lambda x: gd.scan(lambda c, row: (c + gd.vmap(gd.jit(model))(row).sum(), None), 0.0, x)[0])
    assert gd.jit(gd.vmap(inner))(np.ones((3, 8, 5), np.float32)).tolist() == [[20] * 4] * 3
    assert model.calls.value == 2


def test_inside_replicate_each_device_keeps_its_own_copy():
    model = Holder(total=gd.StateVar(0.0), stream=gd.RandomState(0))

    @gd.parallel
    def add(model, x):
        model.total += x.sum()
        return model.total.value, jax.random.key_data(model.stream.next_key())

    with model.vars().replicate():
        (_, first), (totals, second) = add(model, BATCH), add(model, BATCH)
        assert totals.tolist() == model.total.value.tolist() == [2, 10, 18, 26]
        assert len(np.unique([first, second])) == 16
        with pytest.raises(gd.StateError, match="same devices"):
            gd.parallel(lambda: model.total.value, devices=jax.devices()[:2])()
        with pytest.raises(gd.StateError, match="one stream for each device"):
            model.stream.next_key()
    assert model.total.value == 14


def test_mistakes_are_named():
    with pytest.raises(gd.ArgumentError, match=r"shape \(6,\) evenly among 4"):
        gd.parallel(jnp.sin)(BATCH[:6])
    for options in ({"devices": 4}, {"devices": []}, {"reduce": "mean"}):
        with pytest.raises(gd.ArgumentError, match=next(iter(options))):
            gd.parallel(jnp.sin, **options)
