import copy

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradice as gd
from tests.variables.models import ROWS, Counted, Holder, Scale


def make_model():
    return Holder(a=Scale(2.0), b=Scale(3.0))


def loss(model):
    return model.a(model.b(1.0)) ** 2


def step(model, optimizer):
    optimizer.update(gd.grad(loss)(model))


def get_weights(model):
    return [float(model.a.weight), float(model.b.weight)]


def test_it_follows_plain_optax_and_fresh_pairs_share_one_trace():
    transform, params = optax.adamw(0.1, weight_decay=0.5), jnp.array([2.0, 3.0])
    state = transform.init(params)
    for _ in range(3):
        updates, state = jax.jit(transform.update)(2 * params.prod() * params[::-1], state, params)
        params += updates
    counted = Counted(step)
    compiled = gd.jit(counted, donate=True)
    for _ in range(2):
        model = make_model()
        optimizer = gd.Optimizer(model, optax.adamw(0.1, weight_decay=0.5))
        for _ in range(3):
            compiled(model, optimizer)
        assert get_weights(model) == pytest.approx(params.tolist(), rel=1e-5)
    assert counted.traces == 1


def test_a_compiled_step_distinguishes_learning_rates():
    compiled = gd.jit(step)
    for rate in (0.25, 0.5):
        model = make_model()
        compiled(model, gd.Optimizer(model, optax.sgd(rate)))
        assert get_weights(model) == [2 - 36 * rate, 3 - 24 * rate]


def test_its_state_has_stable_names_and_resumes_from_a_checkpoint(tmp_path):
    runs = [{"model": (model := make_model()), "optimizer": gd.Optimizer(model, optax.adam(0.1))} for _ in range(2)]
    moments = [f"state.0.{moment}.{layer}.weight" for moment in ("mu", "nu") for layer in "ab"]
    assert list(runs[0]["optimizer"].vars().keys()) == ["state.0.count", *moments]
    compiled = gd.jit(step)
    compiled(**runs[0])
    gd.save(tmp_path / "run", runs[0])
    gd.load(tmp_path / "run", runs[1])
    runs.append(copy.deepcopy(runs[0]))
    for run in runs:
        compiled(**run)
    assert get_weights(runs[0]["model"]) == get_weights(runs[1]["model"]) == get_weights(runs[2]["model"])


def test_wrt_and_gradients_from_jax_grad():
    model = make_model().eval()
    gd.Optimizer(model, optax.sgd(0.25), wrt="b").update(jax.grad(loss)(model))
    assert get_weights(model) == [2, -3]


def test_extra_arguments_and_low_precision():
    model = Scale(jnp.asarray(2, jnp.bfloat16))
    optimizer = gd.Optimizer(model, optax.polyak_sgd())
    optimizer.update({"weight": jnp.float32(4)}, value=8.0)
    assert (model.weight.dtype, model.weight.value) == (jnp.bfloat16, 0)


def test_mistakes_are_named_and_change_nothing():
    model = make_model()
    with pytest.raises(gd.ArgumentError, match="model and then an optax transform"):
        gd.Optimizer(optax.sgd(0.1), model)
    with pytest.raises(gd.ArgumentError, match="contains no variables"):
        gd.Optimizer({"name": "no arrays"}, optax.sgd(0.1))
    optimizer = gd.Optimizer(model, optax.sgd(0.1))
    for grads, message in [
        ({"a.weight": 1.0}, "no gradient for 'b.weight'"),
        ({"a.weight": 1.0, "b.weight": ROWS}, r"'b.weight' has shape \(4,\)"),
        ((1.0, {}), "gd.grad returns"),
    ]:
        with pytest.raises(gd.GradiceError, match=message):
            optimizer.update(grads)
    assert get_weights(model) == [2, 3]


def test_a_complex_weight_moves_towards_the_minimum():
    model = Scale(jnp.zeros((), jnp.complex64))
    gd.Optimizer(model, optax.sgd(0.5)).update(gd.grad(lambda m: jnp.abs(m.weight.value - (1 + 3j)) ** 2)(model))
    assert complex(model.weight.value) == pytest.approx(1 + 3j)


@pytest.mark.parametrize(
    ("transform", "needs"),
    [
        (optax.polyak_sgd(), "value="),
        (optax.chain(optax.sgd(0.1), optax.contrib.reduce_on_plateau()), "value="),
        (optax.chain(optax.sgd(0.1), optax.scale_by_zoom_linesearch(5)), "value= and value_fn="),
    ],
)
def test_a_missing_extra_argument_is_named_and_changes_nothing(transform, needs):
    model = make_model()
    with pytest.raises(gd.ArgumentError, match=f"needs {needs} at each step"):
        step(model, gd.Optimizer(model, transform))
    assert get_weights(model) == [2, 3]


def test_a_line_search_gets_the_gradient_and_gives_states_whatever_the_form_of_the_mask():
    model = make_model()
    search = optax.scale_by_backtracking_linesearch(9, decrease_factor=0.5)
    transform = optax.chain(optax.sgd(0.5), optax.masked(optax.set_to_zero(), {"a": False, "b": True}), search)
    gd.Optimizer(model, transform).update(
        gd.grad(loss)(model), value=loss(model), value_fn=lambda state: (state.a.weight * state.b.weight) ** 2
    )
    assert get_weights(model) == [2 - 18 / 8, 3]  # the first of 18, 9, 4.5, ... that lowers the loss


def test_lookahead_follows_plain_optax():
    transform, model = optax.lookahead(optax.sgd(0.01), 2, 0.5), make_model()
    params = optax.LookaheadParams.init_synced(jnp.array([2.0, 3.0]))
    state, optimizer, compiled = transform.init(params), gd.Optimizer(model, transform), gd.jit(step, donate=True)
    for _ in range(5):
        updates, state = transform.update(2 * params.fast.prod() * params.fast[::-1], state, params)
        params = optax.apply_updates(params, updates)
        compiled(model, optimizer)
    np.testing.assert_allclose(get_weights(model), params.fast, rtol=1e-6)
    with pytest.raises(gd.ArgumentError, match="outermost"):
        gd.Optimizer(model, optax.chain(optax.clip(1.0), transform))


def test_a_mask_may_be_a_state_and_one_that_fits_nothing_is_named():
    model = make_model()
    mask = gd.state(model, gd.TrainVar).map(lambda path, _: path == "a.weight")
    step(model, gd.Optimizer(model, optax.masked(optax.scale(-1.0), mask)))
    assert get_weights(model) == [2 - 36, 3 + 24]
    with pytest.raises(gd.ArgumentError, match="mask or a tree of labels"):
        gd.Optimizer(model, optax.masked(optax.sgd(1.0), {"a": True, "c": True}))
