"""Replaces the steps that made a record's arrays by those arrays.

A recorded value keeps its dependencies on the samples, through a `depends_on` step. Each scored site gets its recorded
log-probability as a reference, printed as `against`. The surrogate then has exp(score − reference) in place of
box(score).

    >>> def program(logit):
    ...     z = gd.sample("z", gd.Bernoulli(logits=logit), gd.Score(k=1))
    ...     gd.cost("c", logit * gd.blackbox(lambda z: 2 * z)(z))
    >>> show(program, 0.0, after="Replay.rewrite")
    before:
      %0: u32[] = count{}
      %1: f32[], %2: f32[], %3: bool[] = <Score.draw> key %0 in0
      %4: f32[] = site_value 'z' %1
      %5: f32[] = gradice_limit %4
      %6: f32[] = pure_callback %5
      %7: f32[] = convert_element_type in0
      %8: f32[] = mul %7 %6
      site 'z' by Score: value %4, score %2
      cost 'c': value %8
      check "Site 'z': its logits hold NaN.": flag %3
    after:
      %0: u32[] = depends_on in0
      %1: f32[] = depends_on in1
      %2: f32[] = depends_on in2
      %3: f32[], %4: bool[] = <Score.draw> in3 %2
      %5: f32[] = site_value 'z' %2
      %6: f32[] = convert_element_type in3
      %7: f32[] = mul %6 %1
      %8: bool[] = is_finite in4
      %9: bool[] = not %8
      site 'z' by Score: value %5, score %3, against in4
      cost 'c': value %7
      check "Site 'z': its logits hold NaN.": flag %4
      check "Site 'z': its sample was impossible ...": flag %9
"""

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import is_key
from gradice.core.errors import ArgumentError, PlateError
from gradice.core.primitives.derivatives import limit_order
from gradice.engine.bind.sites import IMPOSSIBLE_SAMPLE
from gradice.engine.build.rewriter import Rewriter
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.dataflow import find_required_steps
from gradice.engine.ir.program import Program, RuntimeCheck, Site
from gradice.engine.ir.steps import DependsOn, Join, Split, Step
from gradice.engine.method import Method
from gradice.engine.passes.analysis import Analysis
from gradice.estimators.base import Estimator
from gradice.estimators.baselines.base import get_baseline
from gradice.methods.replay.axis_substitution import replace_axes
from gradice.methods.replay.record import ArrayType, Record, RecordedSite, RecordSignature, sort_stored_axes
from gradice.methods.replay.recording import InputRoles, plan_recording

_OTHER_ROWS = "The batch's rows are not those of the record. Select the same ones, as in batch[i] and record.take(i)."
_UNMASKED = (
    "A row or an outcome that had no weight in the record has some now, so the replay needs samples that were never "
    "made. Record again, or keep the mask from changing with the model's weights."
)
_NOT_THE_MODEL = (
    "gd.replay was differentiated by an argument that its recorded values depend on. Only the first argument, the "
    "model, may differ from the recorded one: move these weights there."
)


class Replay(Method):
    """Rewrites a program so that it makes a record, or given one, so that it replays it.

    Attributes:
        recorder: Set by `rewrite`.
    """

    recorder: "RecordRewriter"

    def __init__(self, roles: InputRoles, record: Record | None) -> None:
        super().__init__(())
        self._roles, self._record = roles, record

    def rewrite(self, program: Program, analysis: Analysis) -> Program:
        self.recorder = RecordRewriter(program, analysis, self._roles)
        return (
            self.recorder.rewrite_for_record()
            if self._record is None
            else self.recorder.rewrite_for_replay(self._record)
        )


class RecordRewriter:
    """The rewrites for recording and for replaying, and the layout of the record that they share.

    Attributes:
        sites: The indices of the sites whose samples a record shows, by their names there.
    """

    def __init__(self, program: Program, analysis: Analysis, roles: InputRoles) -> None:
        self.program, self.roles = program, roles
        bare = dataclasses.replace(program, outputs=(), writes=())
        self.recording = plan_recording(Analysis(bare, analysis), roles)
        self.analysis, self.rows = self.recording.analysis, self.recording.rows
        summed = {latent.site for block in program.blocks for latent in block.latents}
        self.sites: dict[str, int] = {}
        for index, site in enumerate(program.sites):
            names = itertools.chain([site.name], (f"{site.name}#{n}" for n in itertools.count(2)))
            if index not in summed and not site.estimator.enumerates:
                self.sites[next(name for name in names if name not in self.sites)] = index
        self._columns = [
            step
            for step in program.steps
            if isinstance(step, Split) and step.axis in self.rows[:1] and step.inputs[0] in roles.batch
        ]

    def get_signature(self) -> RecordSignature:
        program, sites = self.program, []
        for name, index in self.sites.items():
            site = program.sites[index]
            distribution = program.get_distribution(site)
            form = self._get_array_type(program.avals[self.get_sample_slot(site)], self.analysis.get_site_axes(index))
            sites.append(RecordedSite(name, distribution._name, _describe_baseline(site.estimator), form))
        slots = *self.recording.stored, *self.recording.masks
        stored = [self._get_array_type(program.avals[slot], self.analysis[slot].axes) for slot in slots]
        stored += [self._get_array_type(np.uint32(0), self.rows[:1])] * bool(self._columns)
        size = self.rows[0].size if self.rows else None
        return RecordSignature(size, tuple(sites), tuple(cost.name for cost in program.costs), tuple(stored))

    @staticmethod
    def get_sample_slot(site: Site) -> Slot:
        return site.value if site.score is None else site.draws.values  # type: ignore[return-value]

    def rewrite_for_record(self) -> Program:
        """The program whose outputs are the arrays that a record stores, beside the samples."""
        rewriter = Rewriter(self.program)
        return rewriter.finish(outputs=(*self.recording.stored, *self.recording.masks, *self._emit_checksum(rewriter)))

    def rewrite_for_replay(self, record: Record) -> Program:
        """The program at the samples of `record`. It has no outputs, and writes nothing."""
        _check_signature(self.get_signature(), record._outline)
        program, recording, rewriter = self.program, self.recording, Rewriter(self.program)
        self._reject_batch_derivatives()
        resized = self._resize(record)
        rewriter.steps = []
        arrays = {slot: (x, self.analysis[slot].axes) for slot, x in zip(recording.stored, record._kept, strict=False)}
        scored = {index: name for name, index in self.sites.items() if index in recording.scored}
        for index, name in scored.items():
            arrays[self.get_sample_slot(program.sites[index])] = record.values[name], self.analysis.get_site_axes(index)
        for slot, (array, axes) in arrays.items():
            rewriter.constants.pop(slot, None)
            deps = self.analysis[slot].deps
            self._check_unmixed(record, deps)
            rewriter.steps.append(DependsOn((_load_array(rewriter, array, axes),), (slot,), None, deps))

        expected = {*recording.steps, *self._columns}
        for step in filter(expected.__contains__, program.steps):
            self._copy_step(rewriter, step, arrays, record.rows if resized else None)
        for mask, array in zip(recording.masks, record._kept[len(recording.stored) :], strict=False):
            recorded = _load_array(rewriter, array, self.analysis[mask].axes)
            rewriter.checks.append(
                RuntimeCheck(_UNMASKED, rewriter.call(lambda current, stored: current & ~stored, mask, recorded))
            )
        for checksum in self._emit_checksum(rewriter):
            recorded = _load_array(rewriter, record._kept[-1], self.rows[:1])
            rewriter.checks.append(RuntimeCheck(_OTHER_ROWS, rewriter.call(jnp.not_equal, checksum, recorded)))

        sites = list(program.sites)
        for index, name in scored.items():
            reference = _load_array(rewriter, record.log_probs[name], self.analysis.get_site_axes(index))
            provenance = dataclasses.replace(sites[index].provenance, reference=reference)
            sites[index] = dataclasses.replace(sites[index], provenance=provenance)
            impossible = rewriter.call(lambda x: ~jnp.isfinite(x), reference)
            rewriter.checks.append(RuntimeCheck(f"Site {sites[index].name!r}: {IMPOSSIBLE_SAMPLE}.", impossible, index))
        replayed = rewriter.finish(sites=tuple(sites), outputs=(), writes=())
        return replace_axes(replayed, resized) if resized else replayed

    def _get_array_type(self, like: Any, axes: Iterable[Axis]) -> ArrayType:
        sizes = tuple((axis.name, None if axis in self.rows else axis.size) for axis in sort_stored_axes(axes))
        return ArrayType(sizes, tuple(like.shape), str(like.dtype))

    def _emit_checksum(self, rewriter: Rewriter) -> list[Slot]:
        """A number for each row of the batch, if the plate takes any argument as it is."""
        with rewriter.use_label("checksum"):
            return (
                [rewriter.call(_compute_checksum, [step.outputs[0] for step in self._columns])] if self._columns else []
            )

    def _resize(self, record: Record) -> dict[Axis, Axis]:
        """If a plate still has all its rows, the replacements that shrink it to those of `record`."""
        if not self.rows:
            return {}
        plate, full, size = self.rows[0], record._outline.size, record.size
        assert full is not None and size is not None
        if plate.size not in (size, full):
            site = next(iter(self.sites), None)
            raise PlateError(
                f"Plate {plate.name!r} has {plate.size} rows, but the record has {size}"
                + ("" if site is None else f" at site {site!r}")
                + ". Replay it on the rows that it was recorded on, or select both as in batch[i] and record.take(i)."
            )
        # If all rows were taken in another order, a batch has been put in that order too.
        has_batch = any(self.program.avals[slot].shape[:1] == (full,) for slot in self.roles.batch)
        if plate.size == size and (size != full or has_batch or not record._taken):
            return {}
        return {axis: dataclasses.replace(axis, size=size, scale=axis.scale * full / size) for axis in self.rows}

    def _copy_step(self, rewriter: Rewriter, step: Step, recorded: Iterable[Slot], rows: jax.Array | None) -> None:
        """Emits a step of the program. With `rows`, the outermost plate has been cut down to those."""
        inputs = step.inputs
        if rows is not None and isinstance(step, Split | Join) and step.axis in self.rows:
            if isinstance(step, Join):
                raise PlateError(
                    f"Plate {step.axis.name!r} is mixed, and has more rows than the record that was taken from it. "
                    "Open it over the batch and select the same rows of that, or replay the whole record."
                )
            inputs = (rewriter.call(lambda x, rows: x[rows], inputs[0], rewriter.add_constant(rows)),)
        outputs = tuple(rewriter.add_slot(rewriter.avals[slot]) if slot in recorded else slot for slot in step.outputs)
        if (inputs, outputs) == (step.inputs, step.outputs):
            rewriter.steps.append(step)
        else:
            rewriter.clone(step, {}, inputs=inputs, outputs=outputs)

    def _check_unmixed(self, record: Record, deps: Iterable[Any]) -> None:
        for dep in deps if record.size != record._outline.size else ():
            if not dep.mixed.isdisjoint(self.rows):
                raise PlateError(
                    f"A draw or a black box depends on site {self.program.sites[dep.site].name!r} in all rows of plate "
                    f"{self.rows[0].name!r}, so a part of the record would give a biased estimate. Replay all of it."
                )

    def _reject_batch_derivatives(self) -> None:
        """A recorded value would pass no derivative to the arguments that it came from."""
        sites = (self.program.sites[index] for index in self.recording.scored)
        draws = {self.get_sample_slot(site) for site in sites}
        steps = [step for step in self.program.steps if draws.isdisjoint(step.outputs)]
        floats = [slot for slot in self.recording.stored if jnp.issubdtype(self.program.avals[slot].dtype, jnp.inexact)]
        read = {slot for step in find_required_steps(steps, floats, effects=False) for slot in step.inputs}
        limit_order([self.program.constants[slot] for slot in sorted(read & self.roles.batch)], 0, _NOT_THE_MODEL)


def _load_array(rewriter: Rewriter, array: jax.Array, axes: Iterable[Axis]) -> Slot:
    """The slot of an array whose leading dimensions are `axes`, as a record stores them."""
    return functools.reduce(rewriter.split, sort_stored_axes(axes), rewriter.add_constant(jax.lax.stop_gradient(array)))


def _compute_checksum(columns: Sequence[jax.Array]) -> jax.Array:
    total = jnp.zeros((), jnp.uint32)
    for column in columns:
        numbers = jax.random.key_data(column) if is_key(column) else jnp.real(jax.lax.stop_gradient(column))
        bits = jax.lax.bitcast_convert_type(numbers.astype(jnp.float32).ravel(), jnp.uint32)
        total = total * 31 + ((bits ^ (bits >> 16)) * (2 * jnp.arange(bits.size, dtype=jnp.uint32) + 1)).sum(
            dtype=jnp.uint32
        )
    return total


def _describe_baseline(estimator: Estimator) -> str:
    if (baseline := get_baseline(estimator)) is None:
        return repr(getattr(estimator, "baseline", None))
    return type(baseline).__name__ + ("" if baseline.over is None else f"(over={baseline.over!r})")


def _check_signature(expected: RecordSignature, recorded: RecordSignature) -> None:
    ours, theirs = ({site.name: site for site in signature.sites} for signature in (expected, recorded))
    advice = "Replay a record with the program, the sample counts and the shapes that made it."
    for name in ours | theirs:
        if name not in theirs or name not in ours:
            has, lacks = ("program", "record") if name in ours else ("record", "program")
            raise ArgumentError(f"The {has} has the site {name!r}, and the {lacks} does not. {advice}")
        current, stored = ours[name], theirs[name]
        if (current.distribution, current.form) != (stored.distribution, stored.form):
            raise ArgumentError(
                f"Site {name!r} draws {current.form} from {current.distribution}, but the record has {stored.form} "
                f"from {stored.distribution}. {advice}"
            )
        if current.baseline != stored.baseline:
            raise ArgumentError(
                f"Site {name!r} has the baseline {current.baseline}, but its advantages were recorded with "
                f"{stored.baseline}. Give gd.record the same baseline."
            )
    if (expected.costs, expected.kept, expected.size is None) != (recorded.costs, recorded.kept, recorded.size is None):
        raise ArgumentError(
            f"The record has the program's sites, {list(ours)}, but what is computed from them differs. {advice}"
        )
