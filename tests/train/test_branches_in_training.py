import numpy as np
import optax
import pytest

import gradice as gd

# One labelled row in the first half, three in the second, and none in the last batch of two.
DATA = np.float32([8, 5, 5, 5, 1, 1, 2, 5, 5, 5]), np.array([1, 0, 0, 0, 1, 1, 1, 0, 0, 0], bool)


def program(model, batch):
    with gd.plate("data", batch) as (x, labelled):
        gd.cost("c", model["w"] * x)
        gd.metric("weighted", x, weight=labelled)
        gd.cond(labelled, lambda: gd.metric("in a branch", x), lambda: None)


def test_a_weighted_metric_is_pooled_over_parts_and_validation_batches():
    trainer = gd.Trainer(program, {"w": np.float32(1)}, optax.sgd(0.0), accumulate=2)
    history = trainer.fit(
        DATA, steps=1, batch_size=10, validation=[tuple(x[i : i + 4] for x in DATA) for i in (0, 4, 8)]
    )
    names = [prefix + name for prefix in ("", "validation/") for name in ("weighted", "in a branch")]
    assert [float(history[name][-1]) for name in names] == pytest.approx([3] * 4)
    assert not any("weight of" in name for name in history)
