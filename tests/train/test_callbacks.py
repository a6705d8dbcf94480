import numpy as np
import pytest

import gradice as gd
from tests.train.models import ROWS, get_weights, make_sum_trainer

FOUR = np.float32([4])  # on this, the sum trainer's validation loss is |step − 4|


def test_hooks_run_in_order_and_a_callback_may_change_the_model_or_stop():
    calls = []

    class Spy(gd.Callback):
        every = 2

        def on_start(self, trainer):
            calls.append(("start", trainer.step))

        def on_step(self, trainer, metrics):
            calls.append(("step", trainer.step, metrics["loss"]))
            trainer.model["total"].assign(-1.0)

        def on_validation(self, trainer, metrics):
            calls.append(("validation", trainer.step, metrics))

        def on_end(self, trainer):
            calls.append(("end", trainer.step))

    callbacks = [Spy(), gd.Every(5, lambda trainer, _: trainer.stop())]
    make_sum_trainer().fit([FOUR], steps=99, validation=FOUR, validate_every=4, callbacks=callbacks)
    assert calls == [
        ("start", 0),
        ("step", 2, 6),
        ("step", 4, 5.75),
        ("validation", 4, {"validation/loss": 0}),
        ("end", 5),
    ]


def test_early_stopping_and_the_best_model_survive_a_resume(tmp_path):
    def fit(steps):
        trainer = make_sum_trainer(directory=tmp_path)
        stopping = gd.EarlyStopping(patience=3)
        trainer.fit([ROWS], steps=steps, validation=FOUR, validate_every=1, best="loss", callbacks=stopping)
        return trainer

    at_best = get_weights(fit(4))
    assert fit(6).step == 6
    assert fit(99).step == 7
    (tmp_path / "best.safetensors").unlink()
    trainer = fit(99)
    assert (trainer.step, trainer.best.step, trainer.best.value) == (7, 4, 0)
    assert get_weights(trainer) != at_best
    trainer.restore_best()
    assert get_weights(trainer) == at_best
    other = make_sum_trainer()
    gd.load(tmp_path / "best.safetensors", other.model)
    assert get_weights(other) == at_best


def test_higher_may_be_better():
    trainer = make_sum_trainer()
    stopping = gd.EarlyStopping("validation/loss", patience=2, min_delta=1.5, mode="max")
    trainer.fit(
        [ROWS], steps=9, validation=0 * FOUR, validate_every=1, best="loss", best_mode="max", callbacks=stopping
    )
    assert (trainer.step, trainer.best.step) == (9, 9)
    stopping.min_delta = 2.5
    trainer.fit([ROWS], steps=99, validation=0 * FOUR, validate_every=1, callbacks=stopping)
    assert trainer.step == 9


@pytest.mark.parametrize(
    "options",
    [{"validation": FOUR, "best": "first"}, {"callbacks": gd.EarlyStopping("first")}],
)
def test_a_name_that_validation_lacks_is_rejected_before_the_first_step(options):
    trainer = make_sum_trainer()
    with pytest.raises(gd.GradiceError, match="needs 'validation/first'"):
        trainer.fit([ROWS], steps=9, **options)
    assert trainer.step == 0


class MisspelledHook(gd.Callback):
    def on_validate(self, trainer, metrics):
        pass


class WrongSignatureHook(gd.Callback):
    def on_end(self):
        pass


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        (lambda trainer: None, r"must take \(trainer, metrics\)"),
        (MisspelledHook(), "on_validate would never be called"),
        (WrongSignatureHook(), r"on_end must take \(trainer\)"),
    ],
)
def test_an_invalid_callback_is_rejected_before_the_first_step(callback, message):
    trainer = make_sum_trainer()
    with pytest.raises(gd.ArgumentError, match=message):
        trainer.fit([ROWS], steps=9, callbacks=callback)
    assert trainer.step == 0
