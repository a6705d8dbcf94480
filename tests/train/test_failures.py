"""Steps that raise an exception or fail a runtime check."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from tests.train.models import POINTS, ROWS, BernoulliModel, bernoulli_program, get_weights


class Outage(Exception):
    pass


def make_failing_once(wrap, when):
    """A program whose Python function raises the first time that it sees `when`, a step and a mode."""
    errors = [Outage("The simulator is down.")]

    def simulate(step, training):
        if (step, training) == when and errors:
            raise errors.pop()
        return np.float32(step)

    def program(model, batch, context):
        bernoulli_program(model, batch)
        gd.cost("simulated", wrap(simulate)(context.step, context.training))

    return program


def pure_callback(function):
    return lambda *args: jax.pure_callback(function, jax.ShapeDtypeStruct((), jnp.float32), *args)


def make_trainer(program, **options):
    return gd.Trainer(program, BernoulliModel(), optax.adam(0.05), **options)


@pytest.mark.parametrize(
    ("wrap", "training", "devices"),
    [(gd.blackbox, True, None), (gd.blackbox, True, 4), (gd.blackbox, False, None), (pure_callback, True, None)],
    ids=["black-box", "four-devices", "validation", "pure-callback"],
)
def test_python_that_raises_once_loses_nothing(tmp_path, wrap, training, devices):
    options = {"batch_size": 5, "validation": None if training else POINTS[:5]}
    devices = devices and jax.devices()[:devices]
    trainer = make_trainer(make_failing_once(wrap, (40, training)), directory=tmp_path, devices=devices)
    with pytest.raises(Outage if wrap is gd.blackbox else Exception, match="simulator is down"):
        trainer.fit(POINTS, steps=50, **options)
    saved = make_trainer(bernoulli_program, directory=tmp_path)
    saved.fit(steps=0)
    assert trainer.step == trainer.model.visits.value == saved.step == 40
    assert get_weights(trainer) == get_weights(saved)

    whole = make_trainer(make_failing_once(wrap, None), devices=devices)
    assert trainer.fit(POINTS, steps=50, **options) == whole.fit(POINTS, steps=50, **options)
    assert get_weights(trainer) == get_weights(whole)


def test_a_step_of_ones_own_survives_a_black_box_without_a_directory():
    total = gd.StateVar(0.0)
    reciprocal = gd.blackbox(lambda step: 1 / (3 - int(step)))
    trainer = gd.Trainer.from_step(lambda _, context: total.assign(total + reciprocal(context.step)), total)
    with pytest.raises(ZeroDivisionError):
        trainer.fit(steps=9)
    assert (trainer.step, total.value) == (3, pytest.approx(1 / 3 + 1 / 2 + 1))


def test_a_failure_to_save_does_not_hide_the_error(tmp_path):
    def block_and_fail(trainer, _):
        (tmp_path / "checkpoint-000000001.safetensors").mkdir()
        raise Outage

    with pytest.raises(Outage, match="could not be saved"):
        gd.Trainer.from_step(lambda *_: 1.0, BernoulliModel(), directory=tmp_path).fit(
            steps=2, callbacks=block_and_fail
        )


def two_sites(logit, batch):
    with gd.plate("data", batch) as x:
        gd.cost("fine", gd.sample("good", gd.Categorical(logits=jnp.stack([logit, 0.0]))))
        gd.cost("spoilt", gd.sample("bad", gd.Categorical(logits=jnp.stack([logit + x, 0.0]))))


SPOILT = np.where(ROWS == 9, np.nan, ROWS)


@pytest.mark.parametrize(("accumulate", "devices"), [(1, None), (3, 4)])
def test_the_error_has_the_message_of_each_failed_runtime_check(accumulate, devices):
    devices = devices and jax.devices()[:devices]
    trainer = gd.Trainer(two_sites, 0.0, optax.sgd(0.1), accumulate=accumulate, devices=devices)
    with pytest.raises(gd.NonFiniteError, match=r"Step 1 is not finite .*\n- .*'bad'") as error:
        trainer.fit([ROWS, SPOILT], steps=2)
    assert "'good'" not in str(error.value)
    assert trainer.step == 1 and np.isfinite(trainer.model)


def test_a_failed_runtime_check_in_validation_is_raised_and_training_is_preserved(tmp_path):
    trainer = gd.Trainer(two_sites, 0.0, optax.sgd(0.1), directory=tmp_path)
    with pytest.raises(gd.NonFiniteError, match=r"validation at step 2 .* batch 1\..*\n- .*'bad'"):
        trainer.fit(ROWS, steps=2, batch_size=5, validation=SPOILT)
    assert (tmp_path / "checkpoint-000000002.safetensors").exists()
