"""An expectation inside another program.

To the outer program, the inner estimate and its derivatives are plain functions of the inner samples. All those samples
come from one seed. So the seed is a site of the outer program, and its score is the sum of the inner scores.
"""

from typing import Any

import jax

from gradice.core.errors import EstimatorError
from gradice.engine.ir.program import Program
from gradice.language.inner_expectation import mark_inner_seed
from gradice.language.sites import Sample


def add_outer_site(program: Program, inputs: list[Any]) -> tuple[Sample, jax.Array]:
    """Adds the site to the outer program, and returns its marker and the seed for the inner one."""
    for site in program.sites:
        if site.provenance.external:
            raise EstimatorError(
                f"Site {site.name!r} has an external sample, in an expectation inside another program, "
                "which needs to draw the inner samples itself. Move the site to the outer program."
            )
        if site.provenance.is_lifted:
            raise EstimatorError(
                f"Site {site.name!r} is sampled by jax.random, in an expectation inside another program, which needs "
                "to draw the inner samples itself. Write it with gd.sample."
            )
        plain = not site.coupled and (site.score is None or site.estimator.order is None)
        if not plain and program.is_random(site):
            raise EstimatorError(
                f"Site {site.name!r} uses {type(site.estimator).__name__} in an expectation inside another program, "
                "which needs the probability of the inner samples. Use Score, Pathwise or Enumerate there."
            )
    return mark_inner_seed(inputs, is_scored=any(site.score is not None for site in program.sites))
