import pytest

from examples.adaptive_depth import train

pytestmark = pytest.mark.slow


def test_it_learns_to_spend_more_layers_on_far_points():
    error, near, far = train(steps=400)
    assert error < 1 and far > near + 2
