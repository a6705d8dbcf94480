import jax
import jax.numpy as jnp
import pytest

import gradice as gd
from gradice.core.extras import import_extra


def test_a_missing_extra_is_named():
    with pytest.raises(ImportError, match=r"\[plot\] extra"):
        import_extra("no_such_package.pyplot", "plot")


def test_box_is_one_with_the_derivatives_of_a_ratio_also_in_a_program():
    def ratio(p):
        return gd.box(jnp.log(p**3))

    loss = gd.expectation(lambda p: gd.cost("c", ratio(p)))
    for f in (ratio, lambda p: loss(p, key=jax.random.key(0))):
        assert [f(2.0), jax.grad(f)(2.0), jax.hessian(f)(2.0)] == pytest.approx([1, 1.5, 1.5])
    assert gd.box(-jnp.inf) == 1


@pytest.mark.parametrize("shape", [(), (5,), (3, 0), (4, 7)])
def test_our_random_bits_are_those_of_jax(shape):
    key = jax.random.fold_in(jax.random.key(7), 1)
    assert gd.run(lambda key: jax.random.bits(key, shape))(key).tolist() == jax.random.bits(key, shape).tolist()
