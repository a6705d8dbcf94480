"""Runs ordinary JAX code for several independent keys, which serve as each other's baselines."""

import functools
from collections.abc import Collection
from typing import Any

import jax
import numpy as np

from gradice.core.arrays import is_key, is_raw_key
from gradice.core.errors import EstimatorError
from gradice.engine.bind.sites import DEFAULT_SAMPLES
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Program
from gradice.engine.ir.statements import AbstractSite, Estimated
from gradice.engine.ir.steps import Op, Step
from gradice.engine.passes.analysis import Analysis
from gradice.lifting.dataflow import Dataflow, Editor, get_arguments

PLATE_NAME = "samples"


def count_samples(program: Program, num_samples: int | None, later: Collection[Any]) -> int:
    """`num_samples`, else the size that an estimator gives the plate, else 4 if a lifted sample is scored.

    A program with cost statements gets 1 if such samples depend only on `later` arguments, as when it binarizes data.
    """
    sites = [step for step in program.steps if isinstance(step, AbstractSite) and isinstance(step.binding, Estimated)]
    estimators = {site: site.binding.estimator for site in sites}  # type: ignore[union-attr]
    lifted = {site: estimator for site, estimator in estimators.items() if site.is_lifted and site.drawn}
    for site, estimator in lifted.items():
        if estimator.plate != PLATE_NAME:
            raise EstimatorError(f"Site {site.name!r} comes from jax.random, so its plate must be {PLATE_NAME!r}.")
    if num_samples is not None or all(estimator.k == 1 for estimator in lifted.values()):
        return num_samples or 1
    shared = {site: x for site, x in estimators.items() if x.plate == PLATE_NAME and (site in lifted or not site.drawn)}
    sizes = [x.k for x in shared.values() if x.k not in (None, 1)]
    has_statement = any(x.k is None for site, x in shared.items() if site not in lifted)
    if sizes:
        return sizes[0] or 1
    learned = Dataflow(program, later).differentiable
    is_learned = any(slot in learned for site in lifted for slot in site.parameters)
    return DEFAULT_SAMPLES if has_statement or is_learned or program.returned is not None else 1


def replicate_keys(program: Program, count: int, *, with_sites: bool) -> Program:
    """Splits every key that is not a site's along a sample plate of size `count`. `with_sites` adds all sites too."""
    if count == 1:
        return program
    dataflow, editor = Dataflow(program), Editor(program)
    plate = editor.add_axis(PLATE_NAME, "sample", count, scale=1 / count)

    @functools.cache
    def replicate(key: Slot) -> Slot:
        return editor.split(editor.call(functools.partial(_split_keys, count), key), plate)

    roots = _find_root_keys(dataflow)
    arguments = roots.intersection(program.constants)
    for slot in sorted(roots - arguments):
        editor.fill([slot], [replicate(editor.detach(slot))])
    for step in program.steps:
        if not arguments.isdisjoint(step.inputs):
            editor.replace(step, inputs=tuple(replicate(x) if x in arguments else x for x in step.inputs))
        if isinstance(step, AbstractSite) and with_sites:
            editor.replace(step, within=(*step.within, plate))
    program = editor.finish()
    analysis = Analysis(program)
    for site in (step for step in program.steps if isinstance(step, AbstractSite) and step.is_lifted and step.drawn):
        if plate not in analysis[site.drawn[0]].axes:
            raise EstimatorError(
                f"The key of {site.name!r} cannot be split into {count} independent ones. Pass a key as an argument, "
                "or set num_samples=1."
            )
    return program


def _find_root_keys(dataflow: Dataflow) -> set[Slot]:
    """The keys from which all others derive: those among the arguments, and those made from a seed."""
    program, avals = dataflow.program, dataflow.avals
    arguments = {slot for slot, x in program.constants.items() if isinstance(x, jax.core.Tracer)}
    derived = dataflow.find_descendants([program.seed, *arguments])
    makers = [step for step in program.steps if _makes_key(step) and step.outputs[0] in derived]
    wrapped = dataflow.find_ancestors(
        [step.inputs[0] for step in makers],
        lambda step, slot: get_arguments(step, slot) if avals[slot].dtype == np.uint32 else (),
    )
    given = {slot for slot in arguments if is_key(avals[slot]) or (slot in wrapped and is_raw_key(avals[slot]))}
    below = dataflow.find_descendants([*given, *(step.outputs[0] for step in makers)])
    return given.union(step.outputs[0] for step in makers if below.isdisjoint(step.inputs))


def _makes_key(step: Step) -> bool:
    return isinstance(step, Op) and step.name in ("random_wrap", "random_seed")


def _split_keys(count: int, keys: jax.Array) -> jax.Array:
    if not is_key(keys):
        return jax.random.key_data(_split_keys(count, jax.random.wrap_key_data(keys)))
    return jax.vmap(functools.partial(_split_keys, count), 0, 1)(keys) if keys.ndim else jax.random.split(keys, count)
