import logging
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest

import gradice as gd
from tests.variables.models import ROWS, Holder, Scale


@pytest.fixture
def model():
    a = Scale(2.0)
    return Holder(a=a, b=Scale(3.0), tied=a.weight)


def product(model):
    return model.b(model.a(1.0))


def test_substitution_nests_and_restores(model):
    for run in (product, gd.jit(product), lambda _, run=gd.jit(lambda: product(model)): run()):  # noqa: B008
        assert run(model) == 6
        with gd.use_values(model, {"tied": 5.0}):
            with gd.use_values(model, {"b": {"weight": 7.0}}):
                assert run(model) == 35
                with gd.use_variables(model.a):
                    assert run(model) == 14
            assert run(model) == 15
        assert run(model) == 6
    assert model.a.calls.value == 15


def test_an_exception_restores_and_other_threads_see_nothing(model):
    with pytest.raises(KeyError), gd.use_values(model, {"a.weight": 5.0}), ThreadPoolExecutor(1) as pool:
        assert pool.submit(product, model).result() == 6
        raise KeyError
    assert product(model) == 6


def test_substitution_has_derivatives_of_any_order(model):
    def fourth_power(weight):
        with gd.use_values(model, {"a.weight": weight}):
            return gd.jit(lambda m: m.a(m.tied.value) ** 2)(model)

    model.eval()
    assert jax.jit(jax.grad(jax.grad(jax.grad(fourth_power))))(3.0) == 72


def test_use_variables_inside_transforms(model):
    def both(model):
        with gd.use_values(model, {"a.weight": 5.0}):

            def body(carry, _):
                with gd.use_variables(model):
                    stored = model.a.weight.value
                return carry + stored**2 + model.a.weight, None

            return gd.scan(body, 0.0, length=2)[0]

    value, grads = gd.jit(gd.value_and_grad(both))(model)
    assert (value, grads.a.weight) == (18, 8)


def test_use_variables_cannot_silently_miss_a_substitution_outside_jit(model):
    @gd.jit
    def stored(model):
        with gd.use_variables(model):
            return product(model)

    assert stored(model) == 6
    with gd.use_values(model, {"a.weight": 5.0}), pytest.raises(gd.StateError, match="same side"):
        stored(model)


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"a.wieght": 1.0}, r"'a\.wieght' \(did you mean 'a\.weight'"),
        ({"a.calls": 1.0}, r"only TrainVars.*'a\.calls'"),
        ({"a.weight": ROWS}, r"'a\.weight' holds float32\[\] and cannot take float32\[4\]"),
        ({"a.weight": 1.0, "tied": 4.0}, "one tied variable"),
        ([1.0], "State or a dict"),
    ],
)
def test_bad_values_are_rejected(model, values, message):
    with pytest.raises(gd.GradiceError, match=message), gd.use_values(model, values):
        pass


def test_a_substituted_weight_cannot_be_assigned(model):
    with gd.use_values(model, {"a.weight": 5.0}), pytest.raises(gd.StateError, match="use_values"):
        model.a.weight.assign(1.0)
    assert model.a.weight.value == 2


def test_substitutions_are_logged(model, caplog):
    with caplog.at_level(logging.DEBUG, "gradice"), gd.use_values(model, {"b.weight": 1.0}), gd.use_variables(model):
        assert caplog.messages == ["use_values substitutes ['b.weight']", "use_variables restores ['b.weight']"]


def test_functional_is_pure_under_plain_jax():
    model = Scale()
    pure = gd.functional(model)
    output, updates = jax.jit(pure)({"weight": 3.0, "calls": 4.0}, 2.0)
    assert (output, updates.to_pure_dict(), updates.flat_state().types) == (6, {"calls": 5}, {"calls": gd.StateVar})
    grads, updates = jax.grad(pure, has_aux=True)(gd.state(model, gd.TrainVar), 7.0)
    assert (grads.weight, updates.calls) == (7, 1)
    assert jax.jit(lambda m: gd.functional(m)({}, 1.0))(model)[1].calls == 1
    assert (model.weight.value, model.calls.value) == (2, 0)


def test_functional_passes_on_writes_to_other_variables(model):
    pure = gd.functional(model.a, lambda: product(model))
    assert pure({"weight": 4.0})[0] == 12
    assert (model.a.calls.value, model.b.calls.value) == (0, 1)
    with pytest.raises(gd.StateError, match="plain JAX"):
        jax.jit(pure)({})


def test_initial_values_are_fresh_and_leave_the_model(model):
    values = gd.initial_values(model, jax.random.key(0))
    assert values.flat_state().paths == ("a.weight", "b.weight")
    assert values.a.weight != values.b.weight
    assert gd.initial_values(model, jax.random.PRNGKey(0)).a.weight == values.a.weight
    assert product(model) == 6
    with pytest.raises(gd.StateError, match="no initialiser for 'bare'"):
        gd.initial_values(Holder(bare=gd.TrainVar(1.0)), jax.random.key(0))


def test_a_compiled_function_distinguishes_initializers():
    sample = gd.jit(gd.initial_values)
    models = [Holder(w=gd.TrainVar(0.0, init=jax.nn.initializers.constant(c))) for c in (1.0, 2.0)]
    assert jnp.array([sample(model, jax.random.key(0)).w for model in models]).tolist() == [1, 2]
