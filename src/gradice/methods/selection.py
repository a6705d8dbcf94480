"""Gives every site a binding: the caller's choice, else the program's hint, else a default.

>>> def program(logit):
...     gd.cost("c", gd.sample("z", gd.Bernoulli(logits=logit)))
>>> show(program, jnp.zeros(()), after="select")
before:
  %0: f32[] = sample 'z' in0
  cost 'c': value %0
after:
  %0: f32[] = sample 'z' by Score in0
  cost 'c': value %0
"""

import dataclasses
from collections.abc import Callable, Mapping

from gradice.core.errors import EstimatorError, PlateError
from gradice.core.tracing.jaxprs import annotate_error
from gradice.distributions.base import Distribution
from gradice.distributions.finite import OutcomeTable
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.blocks import ParticleBlock
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import AbstractSite, Binding, Estimated, Mode, Sampled
from gradice.estimators.base import Estimator
from gradice.estimators.enumeration import Enumerate
from gradice.estimators.pathwise import Pathwise
from gradice.estimators.score_function.score import Score
from gradice.lifting.dataflow import is_continuous_site
from gradice.lifting.sites import ScoreOnly
from gradice.methods.particles.estimator import select_particle_estimator

# Given a site's name and distribution, what to use in place of the program's own estimator, or None.
type Policy = Callable[[str, Distribution], Estimator | Binding | None]


def apply_policy(program: Program, policy: Policy) -> Program:
    """Binds the continuous sites that the caller has a choice for, since lifting treats them accordingly."""
    rewriter = Rewriter(program)
    for position, step in enumerate(program.steps):
        if not (isinstance(step, AbstractSite) and is_continuous_site(program, step)):
            continue
        choice = policy(step.name, program.get_distribution(step))
        if choice is not None and (isinstance(choice, Estimator) or _find_filter(program, step) is None):
            rewriter.steps[position] = _rebind(rewriter, step, choice)
    return program if rewriter.steps == list(program.steps) else rewriter.finish()


def select_bindings(program: Program, policy: Policy) -> Program:
    rewriter = Rewriter(program)
    for position, step in enumerate(program.steps):
        if isinstance(step, AbstractSite):
            with annotate_error(step.origin):
                choice = _select(program, step, policy)
                default = Pathwise() if program.get_distribution(step).reparameterised and not step.drawn else Score()
                if step.is_lifted and not _keeps_sample(program, step, choice or default):
                    step = dataclasses.replace(step, drawn_count=0)
            rewriter.steps[position] = _rebind(rewriter, step, choice or default, is_default=choice is None)
    return rewriter.finish()


def rebind_sites(program: Program, estimators: Mapping[int, Estimator]) -> Program:
    """Replaces the estimators of some sites, by their indices."""
    rewriter = Rewriter(program)
    for position, step in enumerate(program.steps):
        if isinstance(step, AbstractSite) and step.index in estimators:
            rewriter.steps[position] = _rebind(rewriter, step, estimators[step.index])
    return rewriter.finish() if estimators else program


def _rebind(
    rewriter: Rewriter, step: AbstractSite, choice: Estimator | Binding, *, is_default: bool = False
) -> AbstractSite:
    binding = rewriter.add_estimator(choice, is_default=is_default) if isinstance(choice, Estimator) else choice
    settings = binding.settings if isinstance(binding, Estimated) else ()
    return dataclasses.replace(step, binding=binding, inputs=(*step.parameters, *settings, *step.drawn))


def _select(program: Program, step: AbstractSite, policy: Policy) -> Estimator | Binding | None:
    """The site's binding, or `None` if it is left to the default."""
    distribution = program.get_distribution(step)
    if step.block is not None:
        if (table := OutcomeTable(distribution)).count_joint_outcomes(program.max_samples + 1) > program.max_samples:
            raise PlateError(
                f"Site {step.name!r} in gd.marginalize({step.block!r}) has {table.outcomes}^{table.variable_count} "
                f"outcomes, and max_samples is {program.max_samples:,}. If each variable has costs of its own, draw "
                "them in a gd.plate."
            )
        return Enumerate(program.max_samples)
    if isinstance(distribution, ScoreOnly) and isinstance(policy(step.name, distribution), Mode):
        return Sampled()
    choice = policy(step.name, distribution) or step.binding
    if (block := _find_filter(program, step)) is not None:
        return select_particle_estimator(
            program, block, step, choice if isinstance(choice, Estimator) else step.binding
        )
    return choice


def _find_filter(program: Program, step: AbstractSite) -> ParticleBlock | None:
    return next((block for block in program.filters if block.particles in step.within), None)


def _keeps_sample(program: Program, step: AbstractSite, choice: Estimator | Binding) -> bool:
    """Whether a lifted site takes the sample that the program made. Most estimators must make their own."""
    keeps = choice.scores_plainly if isinstance(choice, Estimator) else not isinstance(choice, Mode)
    if not keeps and isinstance(program.get_distribution(step), ScoreOnly):
        raise EstimatorError(
            f"Site {step.name!r} is continuous noise that reaches a discontinuity, so {type(choice).__name__} does not "
            "apply to it. Use Score there, or leave it to the default."
        )
    return keeps
