"""Reports how much the probabilities of a site's samples have changed since they were drawn."""

from collections import defaultdict
from typing import Any

import jax
import jax.numpy as jnp

from gradice.core.arrays import safe_divide
from gradice.engine.ir.program import Program, Site
from gradice.engine.method import Method
from gradice.engine.runtime.tensors import Tensor, lift
from gradice.engine.surrogate.evaluation import Evaluation


class RatioMetrics(Method):
    @staticmethod
    def handles(program: Program, site: Site) -> bool:
        return site.estimator.scores_plainly

    def compute_metrics(self, evaluation: Evaluation) -> dict[str, jax.Array]:
        return compute_ratio_metrics(evaluation)


def compute_ratio_metrics(evaluation: Evaluation) -> dict[str, jax.Array]:
    """For each site with ratios ρ, one for each sample and step:

    - `ess`, the effective sample size (Σρ)²/Σρ², which is the number of samples if all ratios are 1;
    - `clipped`, the share of the ratios that lie outside the estimator's range;
    - `log_ratio`, the mean of log ρ;
    - `kl`, the mean of ρ − 1 − log ρ, which estimates the divergence from the old distribution to the new.
    """
    parts: dict[str, list[Any]] = defaultdict(list)  # sites in different branches may share a name
    counts: dict[str, Any] = defaultdict(float)
    for index, log_ratio in evaluation.log_ratios.items():
        site = evaluation.plan.program.sites[index]

        def statistics(log_ratio: jax.Array, settings: Any, site: Site = site) -> jax.Array:
            ratio = jnp.exp(log_ratio)
            clipped = site.build_estimator(settings).clipped(ratio) != ratio
            return jnp.stack([ratio, ratio**2, clipped, log_ratio, jnp.expm1(log_ratio) - log_ratio])

        result = lift(statistics, log_ratio, [evaluation.values[slot] for slot in site.settings])
        when = [] if site.when is None else [site.when]
        parts[site.name].append((result.map(jax.lax.stop_gradient), evaluation.get_site_reach(site), when))
        mask = evaluation.plan.program.masks.get(site.score)  # type: ignore[arg-type]
        active = Tensor(True) if mask is None else evaluation.values[mask]
        counts[site.name] += jnp.sum(active.broadcast(log_ratio.axes).array)
    metrics: dict[str, jax.Array] = {}
    for name, part in parts.items():
        first, second, clipped, mean, kl = evaluation.compute_pooled_mean(part)[0]
        result = {"ess": counts[name] * safe_divide(first**2, second), "clipped": clipped, "log_ratio": mean, "kl": kl}
        metrics |= {f"{name}/{kind}": value for kind, value in result.items()}
    return metrics
