"""Prepares the continuous `gd.sample` sites on which a discontinuity depends.

A site without an estimator is either *expanded* into the ordinary JAX of its sampler, whose noise can then be split, or
given `Score`. A site under `Score` is expanded only if a parameter moves the discontinuity itself, as in `z > θ`.
"""

import dataclasses
import functools
from collections.abc import Iterable
from types import MappingProxyType

import jax

from gradice.core.arrays import widen
from gradice.core.pytrees import partition
from gradice.engine.build.keys import emit_key
from gradice.engine.ir.program import NamedValue, Program, RuntimeCheck
from gradice.engine.ir.statements import AbstractSite, Estimated
from gradice.engine.ir.steps import Alias
from gradice.estimators.score_function.score import Score
from gradice.lifting.dataflow import Editor, KnownCall
from gradice.lifting.samplers import mark_call
from gradice.lifting.sites import renumber_sites


def can_expand(site: AbstractSite) -> bool:
    """Whether its estimator is open, or is a `Score` that the site of its noise can take over."""
    if not isinstance(site.binding, Estimated):
        return site.binding is None and not site.drawn
    estimator = site.binding.estimator
    return type(estimator) is Score and estimator.plate == Score().plate and not (site.binding.settings or site.drawn)


def score_sites(program: Program, sites: Iterable[AbstractSite]) -> Program:
    editor = Editor(program)
    for site in sites:
        editor.replace(site, binding=site.binding or editor.add_estimator(Score()))
    return editor.finish()


def expand_sites(program: Program, sites: Iterable[AbstractSite]) -> Program:
    """Each site's sample becomes a deterministic value of the graph, under the same name."""
    editor, names, named = Editor(program), dict(program.inspection.names), list(program.inspection.named)
    editor.hooks = [mark_call]
    for site in sites:
        editor.steps.remove(site)
        start = len(editor.steps)
        with editor.use_context_of(site):
            key = emit_key(editor, program.seed, site.name, editor.emit_count(site.within))
            outputs, flags = editor.call(functools.partial(_sample, site, editor.avals), key, site.parameters)
            editor.emit_into(site.outputs, Alias, outputs, site.node)
            for cause, flag in flags.items():
                editor.checks.append(RuntimeCheck(f"Site {site.name!r}: {cause}.", editor.select_or(flag, False)))
        editor.steps[start:] = [
            dataclasses.replace(step, site=site) if isinstance(step, KnownCall) else step
            for step in editor.steps[start:]
        ]
        names[site.node] = "deterministic value"
        named.append(NamedValue(site.node, "deterministic", site.outputs[:1], partition(0.0)[1], site.when))
    inspection = dataclasses.replace(program.inspection, names=MappingProxyType(names), named=tuple(named))
    return renumber_sites(editor.finish(inspection=inspection))


def _sample(site: AbstractSite, avals: list, key: jax.Array, parameters: list[jax.Array]) -> tuple[list, dict]:
    distribution = site.distribution.fill(parameters)
    outputs = [distribution.sample(key)]
    if site.with_log_prob:
        outputs.append(widen(distribution.log_prob(outputs[0])).sum().astype(avals[site.outputs[1]].dtype))
    return outputs, distribution._faults()
