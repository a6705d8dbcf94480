import numpy as np
import optax
import pytest

import gradice as gd

TIMESTAMPS = np.full(2, 1_700_000_000_000)


def program(weight, batch):
    with gd.plate("data", batch) as timestamp:
        gd.cost("time", weight + timestamp)


ENTRY_POINTS = {
    "arrays": lambda data: gd.Trainer(program, 0.0, optax.sgd(0.0)).fit(data, steps=1, batch_size=2)["loss"],
    "batches": lambda data: gd.Trainer(program, 0.0, optax.sgd(0.0)).fit([data], steps=1)["loss"],
    "loss": lambda data: gd.expectation(program)(0.0, data),
    "closure": lambda data: gd.expectation(lambda weight: program(weight, data))(0.0),
    "jit": lambda data: gd.jit(lambda x: x.mean())(np.tile(data, 4096)),
    "vmap": lambda data: gd.vmap(lambda x: x)(data),
    "scan": lambda data: gd.scan(lambda carry, x: (carry, x), 0.0, data)[1],
}


@pytest.mark.parametrize("call", ENTRY_POINTS.values(), ids=ENTRY_POINTS)
def test_integers_beyond_32_bits_are_rejected(call):
    with pytest.raises(gd.ArgumentError, match=r"1700000000000.*jax_enable_x64"):
        call(TIMESTAMPS)
    np.testing.assert_allclose(call(np.full(2, -(2**31))), -(2**31))


@pytest.mark.parametrize("name", ["arrays", "loss"])
def test_they_are_accepted_with_64_bits(x64, name):
    assert ENTRY_POINTS[name](TIMESTAMPS) == 1.7e12
