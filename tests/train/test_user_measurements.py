"""`trainer.log`, `fit(evaluate=)` and the state of callbacks."""

import json
import shutil
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from tests.train.models import ROWS, get_weights, make_sum_trainer, read_contents


def read_lines(run_directory):
    return [json.loads(line) for line in (run_directory / "log.jsonl").read_text().splitlines()]


class Walk(gd.Callback):
    """Logs a random walk, so what it logs depends on all of its state."""

    def __init__(self, name="walk"):
        self.name, self.random, self.place = name, np.random.default_rng(len(name)), np.zeros(2)

    def on_step(self, trainer, metrics):
        self.place += self.random.normal(size=2)
        trainer.log(**{self.name: self.place.sum()})

    def state(self):
        return {"random": self.random.bit_generator.state, "place": self.place}

    def restore(self, state):
        self.random.bit_generator.state, self.place = state["random"], state["place"]


class StateCallback:
    """A plain function with state."""

    def __init__(self, stored=None):
        self.stored = stored

    def __call__(self, trainer, metrics):
        pass

    def state(self):
        return self.stored

    def restore(self, state):
        self.stored = state


def test_callbacks_with_state_resume_exactly(tmp_path):
    def fit(trainer, steps):
        return trainer.fit([ROWS], steps=steps, callbacks=[Walk(), Walk("other")])

    whole = fit(make_sum_trainer(directory=tmp_path / "whole"), 8)
    fit(make_sum_trainer(directory=tmp_path / "parts"), 3)
    trainer = make_sum_trainer(directory=tmp_path / "parts")
    fit(trainer, 5)
    assert fit(trainer, 8) == whole
    assert whole.steps("walk").tolist() == list(range(1, 9))
    np.testing.assert_allclose(whole["walk"], np.random.default_rng(4).normal(size=(8, 2)).sum(1).cumsum())
    assert read_lines(tmp_path / "parts") == read_lines(tmp_path / "whole")
    assert read_lines(tmp_path / "whole")[1] == {"step": 1, "walk": whole["walk"][0]}


def test_a_state_preserves_its_types_and_persists_through_a_fit_without_its_callback(tmp_path):
    state = {1: (None, True, "\udc80"), ("a", 2): [-np.inf, 2**100, np.float64(0.5)], "x": jnp.ones(2, "bfloat16")}
    state |= {"key": jax.random.key(3), "dict": {"tuple": np.arange(3)}}
    make_sum_trainer(directory=tmp_path).fit([ROWS], steps=1, callbacks=StateCallback(state))
    trainer, callback = make_sum_trainer(directory=tmp_path), StateCallback()
    trainer.fit([ROWS], steps=2)
    make_sum_trainer(directory=tmp_path).fit([ROWS], steps=2, callbacks=callback)
    assert repr(callback.stored) == repr(state)

    trainer.fit([ROWS], steps=3, callbacks=callback)
    callback.stored = "changed by hand"
    trainer.fit([ROWS], steps=4, callbacks=callback)
    assert callback.stored == "changed by hand"


def test_a_state_that_cannot_be_saved_or_found_is_reported(tmp_path):
    trainer = make_sum_trainer(directory=tmp_path)
    with pytest.raises(gd.ArgumentError, match=r"StateCallback.state\(\) contains this set"):
        trainer.fit([ROWS], steps=1, callbacks=StateCallback([{1}]))
    assert trainer.step == 0

    half = StateCallback()
    half.restore = None
    with pytest.warns(UserWarning, match="StateCallback is not saved with the run"):
        trainer.fit([ROWS], steps=1, callbacks=half)

    callback, before = (
        StateCallback(),
        {name: file for name, file in read_contents(tmp_path).items() if name != "log.jsonl"},
    )
    with (
        pytest.warns(UserWarning, match="no saved state for the callback StateCallback"),
        pytest.raises(gd.CheckpointError, match="callback StateCallback could not be saved"),
    ):
        make_sum_trainer(directory=tmp_path).fit(
            [ROWS], steps=2, callbacks=[callback, lambda *_: callback.restore(object())]
        )
    assert before.items() <= read_contents(tmp_path).items()


def test_a_run_of_format_version_2_still_resumes(tmp_path):
    """The directory is `make_sum_trainer` after fit([ROWS], steps=3, callbacks=Walk())."""
    trainer = make_sum_trainer(directory=shutil.copytree(Path(__file__).parent / "run_v2", tmp_path / "run"))
    with warnings.catch_warnings(action="error"):
        history = trainer.fit([ROWS], steps=5, callbacks=Walk())
    assert history == make_sum_trainer().fit([ROWS], steps=5, callbacks=Walk())


def test_what_is_logged_at_the_end_is_saved_and_the_best_model_is_not(tmp_path):
    class Report(gd.Callback):
        def on_start(self, trainer):
            trainer.log(began=True)

        def on_end(self, trainer):
            trainer.restore_best()
            trainer.log(total=trainer.model["total"].value, missing=np.nan)

    options = {"steps": 3, "evaluate": lambda model: {"total": model["total"].value}, "validate_every": 1}
    make_sum_trainer(directory=tmp_path).fit([ROWS], best="total", callbacks=Report(), **options)
    assert read_lines(tmp_path)[0] == {"step": 0, "began": 1}
    assert read_lines(tmp_path)[-1] == {"step": 3, "total": 4.5, "missing": None}
    before, resumed = read_lines(tmp_path), make_sum_trainer(directory=tmp_path)
    assert resumed.fit([ROWS], **options)["total"].tolist() == [4.5]
    assert resumed.model["total"].value == 7.875
    assert read_lines(tmp_path) == before


def test_log_rejects_what_it_cannot_store():
    trainer = make_sum_trainer()
    cases = [({name: 1}, "cannot use the name") for name in ("loss", "step", "validation/x")]
    cases += [({"fine": 1, "x": value}, "one real number for 'x'") for value in ("1", None, np.ones(2), 1j, [1])]

    def try_all(trainer, _):
        for scalars, message in cases:
            with pytest.raises(gd.ArgumentError, match=message):
                trainer.log(**scalars)

    assert set(trainer.fit([ROWS], steps=1, callbacks=try_all)) == {"loss", "first", "rows"}
    with pytest.raises(gd.StateError, match="only in a callback"):
        trainer.log(x=1)

    class Early(gd.Callback):
        def on_start(self, trainer):
            trainer.log(first=0)

    with pytest.raises(gd.ArgumentError, match="cannot use the name 'first'"):
        make_sum_trainer().fit([ROWS], steps=1, callbacks=Early())


class Descent(gd.Module):
    def __init__(self):
        self.w, self.noise = gd.TrainVar(0.0), gd.RandomState(0)


def descent(**options):
    """Needs no data, and lowers its weight by 1 at each step."""
    return gd.Trainer(lambda model: gd.cost("w", model.w.value), Descent(), optax.sgd(1.0), **options)


@pytest.mark.parametrize("devices", [None, 2])
def test_evaluate_judges_a_run_without_data(tmp_path, devices):
    def evaluate(model):
        model.noise.next_key()
        return {"gap": abs(model.w.value + 4), "training": model.training, "sample": jax.random.uniform(gd.key())}

    gd.seed(5)
    trainer = descent(directory=tmp_path, devices=devices and jax.devices()[:devices])
    stopping = gd.EarlyStopping("gap", patience=2)
    history = trainer.fit(steps=99, evaluate=evaluate, validate_every=2, best="gap", callbacks=stopping)
    assert history.steps("validation/gap").tolist() == [2, 4, 6, 8]
    assert history["validation/gap"].tolist() == [2, 0, 2, 4]
    assert not history["validation/training"].any() and trainer.model.training
    assert len(set(history["validation/sample"])) == 1
    assert get_weights(trainer)["noise"] == get_weights(descent())["noise"]
    assert gd.key() == gd.RandomState(5).next_key()
    gd.load(tmp_path / "best.safetensors", best := Descent())
    assert best.w.value == -4


def test_an_invalid_evaluate_is_rejected_and_loses_no_step():
    trainer = descent()
    for options, message in [
        ({"evaluate": 3}, "function of the model"),
        ({"evaluate": lambda batch, context: {}}, r"must take \(model\)"),
        ({"evaluate": dict, "validation": ROWS}, "only one of them"),
    ]:
        with pytest.raises(gd.ArgumentError, match=message):
            trainer.fit(steps=2, **options)
    assert trainer.step == 0
    for results, message in [(1.0, "a dict of numbers"), ({"a": ROWS}, "one real number"), ({"a": 1}, "best needs")]:
        with pytest.raises(gd.ArgumentError, match=message):
            trainer.fit(steps=2, evaluate=lambda _, results=results: results, best="b")
    assert trainer.fit(steps=2, evaluate=lambda model: {"b": model.w.value}, best="b")["validation/b"].tolist() == [-2]
