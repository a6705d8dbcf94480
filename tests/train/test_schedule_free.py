import jax.numpy as jnp
import numpy as np
import optax
import optax.contrib

import gradice as gd
from tests.train.models import ROWS

TRANSFORM = optax.contrib.schedule_free_adamw(0.5)


def program(weights, batch):
    gd.cost("error", ((weights - 3) ** 2).sum())


def compute_evaluation_weights(step_count):
    weights = jnp.zeros(2)
    state = TRANSFORM.init(weights)
    for _ in range(step_count):
        updates, state = TRANSFORM.update(2 * (weights - 3), state, weights)
        weights = optax.apply_updates(weights, updates)
    return optax.contrib.schedule_free_eval_params(state, weights)


def test_validation_and_the_model_use_the_evaluation_weights_and_resuming_is_exact(tmp_path):
    expected, options = compute_evaluation_weights(6), {"validation": [ROWS], "validate_every": 2, "best": "loss"}
    whole = gd.Trainer(program, jnp.zeros(2), TRANSFORM)
    whole.fit([ROWS], steps=6, **options)
    np.testing.assert_allclose(whole.model, expected, rtol=1e-5)
    np.testing.assert_allclose(whole.history["validation/loss"][-1], ((expected - 3) ** 2).sum(), rtol=1e-5)

    for last_steps in ([2, 3], [6]):
        resumed = gd.Trainer(program, jnp.zeros(2), TRANSFORM, directory=tmp_path)
        for steps in last_steps:
            resumed.fit([ROWS], steps=steps, callbacks=lambda *_: None, **options)
    np.testing.assert_array_equal(resumed.model, whole.model)
    np.testing.assert_array_equal(gd.load(tmp_path / "best.safetensors", jnp.zeros(2)), whole.model)
