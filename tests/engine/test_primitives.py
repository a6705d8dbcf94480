"""The table knows every primitive of JAX, and what it says of them is true."""

import jax
import jax.extend.random
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive, primitives
from jax.interpreters import ad, batching, mlir

import gradice as gd
from gradice.engine.ir import primitives as table
from tests.helpers import KEY, list_equations, make_gradient_fn
from tests.statistics import assert_unbiased

MODULES = primitives, jax.lax, jax.lax.linalg, jax.random, jax.extend.random, jax.custom_derivatives


def find_missing_primitives(names):
    return sorted(set(names) - set(table.TABLE))


def list_public_names():
    return {value.name for module in MODULES for value in vars(module).values() if isinstance(value, Primitive)}


def test_every_public_primitive_is_in_the_table():
    assert len(list_public_names()) > 150
    assert find_missing_primitives(list_public_names()) == []


def test_so_is_every_primitive_behind_the_samplers():
    def draws(key, x):
        samplers = jax.random.poisson, jax.random.gamma, jax.random.categorical, jax.random.geometric
        return [sampler(key, x) for sampler in samplers], jax.random.permutation(key, x), jax.random.key_data(key)

    assert (
        find_missing_primitives(e.primitive.name for e in list_equations(jax.make_jaxpr(draws)(KEY, jnp.ones(3)).jaxpr))
        == []
    )


def test_a_primitive_that_the_table_lacks_is_detected(monkeypatch):
    monkeypatch.delitem(table.TABLE, "floor")
    assert find_missing_primitives(list_public_names()) == ["floor"]


def test_no_name_is_in_two_groups():
    assert sum(len(names.split()) for names in table._GROUPS) == len(table.TABLE)


def test_a_sample_that_reaches_an_unknown_primitive_is_scored():
    wrap = Primitive("wrap")
    wrap.def_abstract_eval(lambda x: x)
    mlir.register_lowering(wrap, mlir.lower_fun(lambda x: x - jnp.round(x), multiple_results=False))
    batching.defvectorized(wrap)
    ad.defjvp(wrap, lambda tangent, x: tangent)

    def program(loc):
        gd.cost("c", wrap.bind(gd.sample("x", gd.Normal(loc, 1.0))))

    assert_unbiased(make_gradient_fn(program, 0.0), 0.0)  # the mean of a sawtooth is flat, and Pathwise gives 1


def list_unary_functions():
    """The functions of jax.lax that are one primitive of one float, by that primitive's name."""
    for name in sorted(table.TABLE):
        try:
            (equation,) = jax.make_jaxpr(getattr(jax.lax, name))(jnp.ones(3)).eqns
        except (AttributeError, TypeError, ValueError):
            continue
        inputs, outputs = ([atom.aval for atom in atoms] for atoms in (equation.invars, equation.outvars))
        if equation.primitive.name == name and inputs == outputs:
            yield name


def test_piecewise_constant_marks_the_functions_with_zero_gradient():
    names, x = list(list_unary_functions()), jnp.array([0.2, 0.4, 0.7])
    gradients = jax.jit(lambda x: [jax.jvp(getattr(jax.lax, name), (x,), (x,))[1] for name in names])(x)
    flat = {name for name, gradient in zip(names, gradients, strict=True) if not np.any(gradient)}
    assert len(names) > 30
    assert flat == {
        name for name in names if table.get_traits(name).piecewise_constant or table.get_traits(name).stops_gradient
    }
