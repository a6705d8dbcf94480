import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import gradice as gd
from tests.helpers import KEY


def test_it_is_a_gru_over_the_real_tokens_and_the_condition():
    layers, condition = gd.nn.GRUDecoder(5, 4, 2, key=KEY), jnp.array([0.5, -1.0])

    @jax.jit
    def both():
        decoder, hidden, expected = layers.given(condition), jnp.zeros(4), []
        for token in (3, 1):
            hidden = layers.cell(jnp.concatenate([layers.embed(token), condition]), hidden)
            expected.append(layers.head(hidden))
        logits, state = decoder.extend(decoder.start(4), jnp.array([-1, 3, 2, 1]), jnp.array([0, 1, 0, 1], bool))
        return jnp.append(logits[1::2], state), jnp.append(jnp.stack(expected), hidden)

    assert_allclose(*both(), atol=1e-6)
    assert isinstance(layers.given(condition), gd.extend.Decoder)


def test_a_missing_or_misshapen_condition_is_rejected():
    layers = gd.nn.GRUDecoder(5, 4, 2, key=KEY)
    with pytest.raises(gd.ArgumentError, match=r"given\(vector\)"):
        layers.start(3)
    with pytest.raises(gd.ArgumentError, match="a condition of shape"):
        layers.given(np.zeros(3))
    with pytest.raises(gd.ArgumentError, match="one example"):
        layers.given(np.zeros((3, 2)))
