"""A program's sites, for the diagnostics to choose estimators by."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from gradice.core.errors import EstimatorError
from gradice.distributions.base import Distribution
from gradice.engine.passes.run_once import reject_stateful
from gradice.estimators.base import Estimator
from gradice.methods.compiler import bind_program
from gradice.programs.entry import add_default_context
from gradice.programs.execution import check_is_scalar
from gradice.programs.overrides import Overrides
from gradice.variables.staging.compilation import stage_function


@dataclass(frozen=True)
class SiteSummary:
    """A site's distribution and estimator, whose arrays are placeholders."""

    distribution: Distribution
    estimator: Estimator
    in_scan: bool
    with_log_prob: bool
    external: bool = False
    is_lifted: bool = False
    is_default: bool = False


def summarize_sites(
    program: Callable[..., Any], args: Any, kwargs: Any, estimators: Mapping[str, Estimator] | None = None
) -> dict[str, SiteSummary]:
    """The program's sites, found without computing anything. Marginalised ones have no estimator to choose."""
    overrides, result = Overrides(estimators), {}

    def inspect_sites(args: Any, kwargs: Any) -> None:
        lowered = bind_program(program, args, kwargs, overrides, has_data=True)[1]
        check_is_scalar(lowered, "A diagnostic")
        overrides.check_used(lowered.sites)
        for block in lowered.filters:
            raise EstimatorError(
                f"gd.marginalize({block.name!r}) is a particle filter, whose value and gradient have a bias that falls "
                "as 1/num_particles, so there is no unbiased estimate to check or compare. To measure that bias, "
                "compare the mean gradient with that of four times as many particles."
            )
        reject_stateful(
            lowered,
            "gd.check and gd.compare run the program many times",
            "Give them the same program on a simulator that is a pure function.",
        )
        summed = {lowered.sites[latent.site] for block in lowered.blocks for latent in block.latents}
        for site in (site for site in lowered.sites if site not in summed):
            distribution = lowered.get_distribution(site)
            origin = site.provenance.external, site.provenance.is_lifted, bool(site.binding and site.binding.is_default)
            result[site.name] = SiteSummary(
                distribution, site.estimator, bool(site.times), site.log_prob is not None, *origin
            )

    stage_function(inspect_sites)(args, add_default_context(program, args, kwargs or {}))
    return result
