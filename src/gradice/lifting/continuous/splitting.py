"""Splits noise at its roots: a threshold on a continuous sample is a discrete site.

Sampling ε is sampling the interval between two roots in which it lies, and then ε within that interval. The interval
is scored, with the derivatives of its ends. ε keeps its value. Its derivative is the one that holds its quantile within
the interval fixed, so that it never crosses a root:

    dε = [(1 − q) · f(low) · d low + q · f(high) · d high] / f(ε),    where q is that quantile and f the density

`uniform < p` is the case in which ε has no other use. Only then is the result right beyond the first derivative.
"""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.lax import stop_gradient

from gradice.core.arrays import widen
from gradice.core.primitives.derivatives import infinitesimal, limit_order
from gradice.distributions.bernoulli import Bernoulli
from gradice.distributions.boundaries import BoundaryTerm
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.steps import Op
from gradice.lifting.continuous.cuts import Cut
from gradice.lifting.continuous.laws import LAWS
from gradice.lifting.continuous.roots import Roots, emit_roots
from gradice.lifting.dataflow import Dataflow
from gradice.lifting.layout import COMPARISONS
from gradice.lifting.samplers import make_bernoulli, replace_by_site
from gradice.lifting.sites import ScoreOnly, SiteEditor, name_sample

_TIE_TOLERANCE = 1e-4


class Partition(ScoreOnly):
    """The interval between `roots`, `(*shape, m)`, in which noise of one of `LAWS` lies. The noise stands for it."""

    def __init__(self, law: str, roots: jax.Array, is_valid: jax.Array) -> None:
        self.law, self.is_valid = law, is_valid & (roots > LAWS[law].low) & (roots < LAWS[law].high)
        self.roots = jnp.where(self.is_valid, roots, LAWS[law].median)

    def log_prob(self, value: Any) -> jax.Array:
        if self.roots.shape[-1] > 1:
            return LAWS[self.law].compute_log_mass(*self._find_ends(value))
        root = self.roots[..., 0]
        return jnp.where(self.is_valid[..., 0], LAWS[self.law].compute_log_tail(root, value >= root), 0)

    def follow_ends(self, value: jax.Array) -> jax.Array:
        """Zero, with the derivative of `value` that holds its quantile within its interval fixed."""
        law, true = LAWS[self.law], jnp.ones(value.shape, bool)
        value = jnp.clip(value, law.low + jnp.finfo(value.dtype).tiny)
        if self.roots.shape[-1] > 1:
            low, has_low, high, has_high = self._find_ends(value)
            beyond = law.compute_log_mass(value, true, high, has_high), law.compute_log_mass(low, has_low, value, true)
            ends = list(zip((low, high), (has_low, has_high), beyond, strict=True))
        else:
            root = self.roots[..., 0]
            ends = [(root, self.is_valid[..., 0], law.compute_log_tail(value, value >= root))]
        scale = self.log_prob(value) + law.log_density(value)
        weights = [jnp.where(exists, jnp.exp(mass + law.log_density(end) - scale), 0) for end, exists, mass in ends]
        return sum(
            (stop_gradient(w) * infinitesimal(end[0]) for w, end in zip(weights, ends, strict=True)),
            jnp.zeros_like(value),
        )

    def _find_ends(self, value: jax.Array) -> tuple[jax.Array, ...]:
        ends, is_below = [], self.roots <= value[..., None]
        for sign, is_candidate in (1, self.is_valid & is_below), (-1, self.is_valid & ~is_below):
            nearest, exists = sign * jnp.where(is_candidate, sign * self.roots, -jnp.inf).max(-1), is_candidate.any(-1)
            ends += [jnp.where(exists, nearest, LAWS[self.law].median), exists]
        return tuple(ends)

    def _find_boundary_terms(self) -> list[tuple[str, BoundaryTerm]]:
        """Two equal roots that move apart open an interval that is never sampled."""
        if self.roots.shape[-1] == 1:
            return []
        order = jnp.where(self.is_valid, stop_gradient(self.roots), jnp.inf)
        _, roots, is_valid = jax.lax.sort((order, self.roots, self.is_valid), num_keys=1)
        gaps = jnp.diff(roots) * jnp.linspace(1, 2, roots.shape[-1] - 1, dtype=roots.dtype)
        is_tie = (gaps == 0) & is_valid[..., 1:] & is_valid[..., :-1]
        message = "a derivative separates two equal thresholds on its noise. Start them at different values"
        return [(message, BoundaryTerm(gaps, is_tie, _TIE_TOLERANCE))]

    def _like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.roots.shape[:-1], self.roots.dtype)


def has_other_use(dataflow: Dataflow, cuts: Sequence[Cut]) -> bool:
    """Whether anything but the discontinuities of its `cuts` reads an array of noise."""
    links = [link for cut in cuts for link in cut.links]
    reads = {(link.step, link.operand) for link in links}
    is_piecewise_linear = any(getattr(link.step, "name", "") == "rem" for link in links)
    return is_piecewise_linear or any((step, x) not in reads for _, x in reads for step in dataflow.get_consumers(x))


def split_noise(editor: SiteEditor, cuts: Sequence[Cut]) -> None:
    """Adds the site for all the cuts in one array of noise."""
    dataflow, noise = editor.dataflow, cuts[0].noise
    is_used = has_other_use(dataflow, cuts)
    if not is_used and _is_bernoulli(dataflow, cuts):
        return _lift_bernoulli(editor, cuts[0])
    with editor.use_context_of(noise.call):
        sample = editor.detach(noise.slot)
        roots = [emit_roots(editor, cut, sample, _get_own_predicate(editor, cut)) for cut in cuts]
        parameters = editor.call(_concatenate, roots)
        message = (
            f"A second derivative reached a threshold on the sample {name_sample(noise.call)!r}, which the program "
            "also uses as a number. Only the first derivative is implemented for that."
        )
        parameters = editor.call(lambda roots: limit_order(roots, 1, message), parameters) if is_used else parameters
        axes = dataflow.get_axes(noise.slot, editor.when)
        value = editor.add_site(
            noise.call,
            editor.call(widen, sample),
            lambda *roots: Partition(noise.law, *roots),
            parameters,
            axes,
            noise.slot,
        )
        if is_used:
            value = editor.call(lambda x, roots: x + Partition(noise.law, *roots).follow_ends(x), value, parameters)
        editor.fill([noise.slot], [editor.call(lambda x: x.astype(editor.avals[noise.slot].dtype), value)])


def _concatenate(roots: Sequence[Roots]) -> Roots:
    return Roots(*(jnp.moveaxis(jnp.concatenate(arrays), 0, -1) for arrays in zip(*roots, strict=True)))


def _get_own_predicate(editor: SiteEditor, cut: Cut) -> Slot | None:
    """The branch that the discontinuity lies in, if its roots can be limited to that."""
    dataflow, when = editor.dataflow, cut.links[0].step.when
    if when is None or when == editor.when or not all(isinstance(link.step, Op) for link in cut.links):
        return None
    is_earlier = max(dataflow.find_prerequisites([when])) < cut.noise.slot
    return when if is_earlier and dataflow.get_axes(when) <= dataflow.get_axes(cut.noise.slot) else None


def _is_bernoulli(dataflow: Dataflow, cuts: Sequence[Cut]) -> bool:
    """Whether it is one comparison of uniform noise with a probability of its own."""
    (noise, links, _), *more = cuts
    step, operand, result, _ = links[0]
    is_comparison = isinstance(step, Op) and step.name in COMPARISONS and len(links) == 1 and not more
    is_own = dataflow.avals[operand].shape == dataflow.avals[result].shape
    return (
        is_comparison
        and noise.law == "uniform"
        and is_own
        and dataflow.get_axes(result) == dataflow.get_axes(operand, step.when)
    )


def _lift_bernoulli(editor: SiteEditor, cut: Cut) -> None:
    op: Any = cut.links[0].step
    (level,), shape = cut.links[0].others, editor.avals[op.outputs[0]].shape
    is_below = (op.name in ("lt", "le")) == (op.inputs[0] == cut.noise.slot)
    sigmoid = editor.dataflow.get_op(level, "logistic")

    def make_distribution(x: jax.Array) -> Bernoulli:
        x = jnp.broadcast_to(widen(x), shape)
        return Bernoulli(logits=x if is_below else -x) if sigmoid else make_bernoulli(x if is_below else 1 - x)

    with editor.use_context_of(op):
        replace_by_site(
            editor,
            cut.noise.call,
            op.outputs[0],
            make_distribution,
            sigmoid.inputs if sigmoid else [level],
            cut.noise.slot,
        )
