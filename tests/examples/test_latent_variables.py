"""The examples with observations and marginals learn."""

import numpy as np
import pytest

from examples import hidden_markov, semi_supervised_vae

pytestmark = pytest.mark.slow


def test_the_hidden_markov_model_recovers_its_transitions_and_states():
    transition, accuracy = hidden_markov.learn(200)
    np.testing.assert_allclose(transition, hidden_markov.TRANSITION, atol=0.04)
    assert accuracy > 0.9  # the nearest mean alone gets 0.86


def test_the_semi_supervised_vae_gains_from_unlabelled_images():
    alone, together = semi_supervised_vae.learn(1200)
    assert together > alone + 0.03 > 0.7
