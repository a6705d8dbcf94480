"""Resolves each discontinuity that a derivative moves: splits the noise, else scores it, else raises an error."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence

from gradice.core.arrays import is_float
from gradice.core.primitives.derivatives import limit_order
from gradice.core.tracing import jaxprs
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.statements import AbstractSite, Estimated
from gradice.engine.ir.steps import Op, Step
from gradice.lifting.continuous.cuts import Cut, CutFinder, Link
from gradice.lifting.continuous.discontinuities import Discontinuities, get_deciding_slots
from gradice.lifting.continuous.laws import LAWS
from gradice.lifting.continuous.noise import Noise, find_noises
from gradice.lifting.continuous.scoring import find_absorbed_steps, score_sample
from gradice.lifting.continuous.splitting import has_other_use, split_noise
from gradice.lifting.dataflow import KnownCall, is_pathwise_site
from gradice.lifting.sites import SiteEditor


class Resolver:
    """Plans until nothing changes, since splitting adds derivatives and scoring removes them.

    Args:
        relevant: The slots that some cost depends on.
        unstopped: Those on which one depends other than through `stop_gradient`, which marks a deliberate bias.
    """

    def __init__(self, editor: SiteEditor, relevant: Collection[Slot], unstopped: Collection[Slot]) -> None:
        self.editor, self._dataflow, self.unstopped = editor, editor.dataflow, unstopped
        self.discontinuities = Discontinuities(editor.dataflow, relevant)
        self._noises = find_noises(editor.dataflow)
        self._scored: dict[Slot, Sequence[Link]] = {}  # by noise, the steps that its sample absorbs
        self.moved: set[Slot] = set()  # the noises that splitting gives a derivative
        while True:
            before = len(self._scored), len(self.moved)
            self._cuts, self.unresolved = self._plan()
            if before == (len(self._scored), len(self.moved)):
                break

    def apply(self) -> None:
        editor, cuts = self.editor, self._cuts
        editor.noisy = self.discontinuities.noisy
        for slot, links in self._scored.items():
            score_sample(editor, self._noises[slot], links)
        for own in cuts.values():
            editor.touch(link.step for cut in own for link in cut.links)
            split_noise(editor, own)
        for step in self.unresolved:
            self._reject(step)

    def _plan(self) -> tuple[dict[Slot, list[Cut]], list[Step]]:
        noises = {slot: noise for slot, noise in self._noises.items() if slot not in self._scored}
        finder, cuts, unsplit = CutFinder(self._dataflow, noises, self.discontinuities.noisy), defaultdict(list), []
        for step in self.discontinuities.find(self._find_differentiable(self._scored)):
            own = finder.find(step)
            is_sampler = own is not None and not has_other_use(self._dataflow, own)
            if is_sampler or any(slot in self.unstopped for slot in step.outputs):
                unsplit += [step] if own is None else []
                for cut in own or ():
                    cuts[cut.noise.slot].append(cut)
        for slot, own in cuts.items():
            if has_other_use(self._dataflow, own):
                self.moved.add(slot)
                self._prefer_scoring(own)
        for step in unsplit:
            self._scored |= self._plan_scores(step)
            self._touch_paths(step)
        return cuts, unsplit

    def _find_differentiable(self, scored: dict[Slot, Sequence[Link]]) -> set[Slot]:
        samples = [links[-1].result if links else slot for slot, links in scored.items()]
        return self._dataflow.find_differentiable(samples, self.moved - scored.keys())

    def _prefer_scoring(self, cuts: Sequence[Cut]) -> None:
        """A root that nears an end of the support has a score of unbounded variance, as a deadline's does."""
        law = LAWS[cuts[0].noise.law]
        if math.isfinite(law.low) or math.isfinite(law.high):
            steps = [cut.links[0].step for cut in cuts]
            scored = self._scored | {slot: links for step in steps for slot, links in self._plan_scores(step).items()}
            if self._find_differentiable(scored).isdisjoint(
                slot for step in steps for slot in get_deciding_slots(step)
            ):
                self._scored = scored
                for step in steps:
                    self._touch_paths(step)

    def _plan_scores(self, step: Step) -> dict[Slot, Sequence[Link]]:
        plans = {noise.slot: find_absorbed_steps(self._dataflow, noise) for noise in self._find_noises_above(step)}
        return {slot: links for slot, links in plans.items() if links is not None}

    def _touch_paths(self, step: Step) -> None:
        self.editor.touch(
            [step, *(self._dataflow.producers[slot] for slot in self.discontinuities.find_noisy_ancestors(step))]
        )

    def _find_noises_above(self, step: Step) -> Iterable[Noise]:
        return [
            self._noises[slot] for slot in sorted(self.discontinuities.find_noisy_ancestors(step) & self._noises.keys())
        ]

    def _reject(self, step: Step) -> None:
        assert isinstance(step, Op | KnownCall)
        editor, name = self.editor, step.name if isinstance(step, Op) else step.function
        location, sources = (
            jaxprs.format_location(step.origin or step.equation),
            self.discontinuities.find_sources(step),
        )
        sites = [x for x in sources if isinstance(x, AbstractSite) and isinstance(x.binding, Estimated)]
        pathwise = [site for site in sites if is_pathwise_site(editor.program, site)]
        if pathwise:
            estimator = type(pathwise[-1].binding.estimator).__name__  # type: ignore[union-attr]
            message = (
                f"A cost depends on site {pathwise[-1].name!r} through a discontinuous operation (`{name}` at "
                f"{location}), so {estimator} would give a wrong derivative. Use Score at that site, name no "
                "estimator there, or use jax.lax.stop_gradient if you mean to ignore it."
            )
        else:
            message = (
                f"A derivative reached the `{name}` at {location}, which may be discontinuous in random noise, so it "
                "could omit a part of the gradient. The noise can neither be split there nor scored. Compare a "
                "monotone function of one sample with the threshold, or move the learned values into the parameters of "
                "the sampler. If the function is continuous, name gd.Pathwise() as the estimator. To ignore the "
                "discontinuity, apply jax.lax.stop_gradient to the operands."
            )
        operands = [slot for slot in get_deciding_slots(step) if is_float(editor.avals[slot])]
        editor.attach_guard(step, operands, lambda arrays: limit_order(arrays, 0, message))
