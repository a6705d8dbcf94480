"""Binds `gd.generate` and `gd.kl_penalty`.

Under `Score` or `PPO` a sequence is one site with a time axis of its own. The decoding loop is an ordinary step with no
derivative, and its result is split into one token for each step. All else is computed from those tokens, so a replay
that puts recorded ones in their place leaves the loop with no reader, and drops it.

    >>> def program(decoder):
    ...     y = gd.generate("y", decoder, jnp.array([1]), 5, gd.Score(k=4), stop=0)
    ...     gd.cost("c", y.mask.sum())
    >>> show(program, gd.nn.GRUDecoder(3, 2), after="bind", before=False)
    after:
      ...
      %4: i32[5], %5: f32[5], %6: f32[5] = <decode> %1 in0 in1 in2 in3 in4 in5 in6 %3
      %7: i32[] = split{time} %4
      ...
      %11: bool[] = depends_on %10
      %12: i32[] = site_value 'y' %7
      ...
      %18: f32[5] = <scores> %16 %17 in5 in6
      ...
      %24: f32[] = depends_on %22
      ...
      site 'y' by Score: value %12, score %25 where %11
      ...

Any other estimator sees a whole sequence as one outcome of an ordinary site, which is then scored in the same way.
"""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.pytrees import partition
from gradice.distributions.categorical import Categorical
from gradice.distributions.sequences import Decoded, TokenSequence, check_is_listed
from gradice.engine.bind.sites import IMPOSSIBLE_SAMPLE, SiteBinder
from gradice.engine.ir.axes import Axis, Slot
from gradice.engine.ir.dependence import Dependency
from gradice.engine.ir.program import Provenance, RuntimeCheck
from gradice.engine.ir.statements import AbstractPenalty, AbstractSequence, Estimated
from gradice.engine.ir.steps import DependsOn, SiteValue
from gradice.estimators.draws import Draws

_EARLIER, _SO_FAR = -2, -1  # as the lags of a `Dependency`: all the steps before this one, and those with this one

_UNDEFINED = "the decoder's logits hold NaN, or are all -inf"
_UNKNOWN = "an external token is not in the decoder's vocabulary"
_MISMATCH = (
    "the decoder's logits differ between reading tokens one by one and reading them together. It may look ahead, or "
    "its cache may be broken. If the gap is only rounding, raise tolerance= in gd.generate"
)


@dataclass(frozen=True)
class _ScoredSequence:
    """A sequence that has been drawn and scored.

    Attributes:
        tokens: Its tokens. With a `time` axis, this slot and `features` say nothing of which of them they depend on.
        features: The decoder's features for them.
    """

    step: AbstractSequence
    time: Axis | None
    tokens: Slot
    features: Any


class Generations:
    """The generated sequences of one program. A penalty on one extends its entry of `costs` over the tokens."""

    def __init__(self, binder: SiteBinder) -> None:
        self.binder, self.costs = binder, list(binder.program.costs)
        self._scored: dict[int, _ScoredSequence] = {}  # by the site's index

    def bind_sequence(self, step: AbstractSequence) -> list[Slot]:
        if isinstance(step.binding, Estimated) and step.binding.estimator.scores_plainly:
            return self._bind_tokens(step, step.binding)
        return self._bind_whole_sequence(step)

    def bind_penalty(self, step: AbstractPenalty) -> list[Slot]:
        def divergences(own: TokenSequence, features: Any, tokens: jax.Array, arrays: list[jax.Array]) -> jax.Array:
            return own.divergences(features, tokens, step.reference.fill(arrays)).astype(dtype)

        builder, scored, dtype = self.binder, self._scored[step.site], self.binder.avals[step.outputs[0]].dtype
        terms = self._call("divergences", scored.step, divergences, scored.features, scored.tokens, step.inputs[1:])
        total = builder.call(jnp.sum, terms)
        if scored.time is None:
            return [total, total]
        cost = self.costs[step.cost]
        self.costs[step.cost] = dataclasses.replace(cost, within=(*cost.within, scored.time))
        return [
            self._add_dependency(total, scored.step),
            self._add_dependency(builder.split(terms, scored.time), scored.step, _EARLIER),
        ]

    def _bind_whole_sequence(self, step: AbstractSequence) -> list[Slot]:
        builder, distribution = self.binder, self.binder.program.get_distribution(step)
        if isinstance(step.binding, Estimated) and not step.drawn and not step.binding.estimator.supports(distribution):
            check_is_listed(step.name, distribution)
        value = builder.emit_site(step, builder.add_slot(builder.avals[step.outputs[0]])).value
        prior = builder.emit_prior(step)
        tokens, mask = self._call("mask", step, _pad_and_mask, value)
        features = self._call("features", step, TokenSequence.features, tokens)
        if isinstance(step.binding, Estimated):
            self._add_check(
                step, _MISMATCH, self._call("check", step, functools.partial(_greedy_exceeds_tolerance, step.tolerance))
            )
        self._scored[step.index] = _ScoredSequence(step, None, tokens, features)
        return [tokens, mask, *self._call("scores", step, TokenSequence.scores, features, tokens), *prior]

    def _bind_tokens(self, step: AbstractSequence, binding: Estimated) -> list[Slot]:
        builder, name, drawn = self.binder, step.name, step.drawn
        plate = builder.shared_plates.get(step.index)
        follows = (*step.parameters, *([] if step.when is None else [step.when]))
        count = builder.emit_count([*step.within, *filter(None, [plate])], (*follows, *drawn))
        decoded = None if drawn else self._call("decode", step, TokenSequence.decode, builder.emit_key(name, count))

        length = builder.program.get_distribution(step).length
        time = builder.add_axis(step.time_name, "time", length, step.order + 1, depth=len(step.times) + 1)
        token = builder.split(drawn[0] if decoded is None else decoded.tokens, time)
        active = builder.split(self._call("mask", step, TokenSequence.mask, builder.join(token, time)), time)
        active = self._add_dependency(builder.select_or(active, False), step, _EARLIER)
        (value,) = builder.emit_like(SiteValue, [token], step.node, step.index)
        tokens, mask = self._call("mask", step, _pad_and_mask, builder.join(value, time))

        # One pass reads all the tokens, so the analysis cannot see that position t depends only on those before it.
        (uncredited,) = builder.emit_like(DependsOn, [tokens], None, frozenset(), frozenset([step.index]))
        features = self._call("features", step, TokenSequence.features, uncredited)
        log_probs, entropy = self._call("scores", step, TokenSequence.scores, features, uncredited)
        self._scored[step.index] = scored = _ScoredSequence(step, time, uncredited, features)
        self._check_draws(scored, decoded, mask, log_probs)

        treedef, parameters, score = step.distribution, step.parameters, builder.split(log_probs, time)
        count, offsets = builder.emit_count([time], [count]), [None] * len(parameters)
        if builder.inspect:
            treedef, parameters, offsets, score = self._emit_inspection(scored, time, count)
        (score,) = builder.limit_order(name, binding.estimator, [builder.limit_unjoined(name, score)])
        score = self._add_dependency(score, step, _SO_FAR)
        with builder.use_predicate(active):
            score = builder.mask_result(score)
            reference = builder.select_or(builder.split(drawn[1], time), 0) if drawn[1:] else None
        builder.add_site(
            step,
            offsets,
            distribution=treedef,
            parameters=parameters,
            follows=(*follows, active),
            count=count,
            plate=plate,
            times=(*step.times, time),
            when=active,
            draws=Draws(token),  # type: ignore[arg-type]
            value=value,
            score=score,
            provenance=Provenance(bool(drawn), reference=reference),
        )
        return [tokens, mask, self._add_dependency(log_probs, step), self._add_dependency(entropy, step)]

    def _check_draws(self, scored: _ScoredSequence, decoded: Any, mask: Slot, log_probs: Slot) -> None:
        step = scored.step
        for cause, flag in self._call("check", step, _check_tokens, scored.tokens, mask, log_probs, step.drawn).items():
            self._add_check(step, cause, flag)
        if decoded is not None:
            with self.binder.use_label("check"):
                gap = self.binder.call(functools.partial(_exceeds_tolerance, step.tolerance), decoded, log_probs, mask)
            self._add_check(step, _MISMATCH, gap, fresh=True)

    def _emit_inspection(
        self, scored: _ScoredSequence, time: Axis, count: Slot
    ) -> tuple[Any, tuple[Slot, ...], list[Any], Slot]:
        """For `gd.trace`, each token's distribution is a `Categorical`: its treedef, arrays, offsets, and score."""
        builder = self.binder
        logits = self._call("scores", scored.step, TokenSequence.logits, scored.features, scored.tokens)
        logits, offset = builder.add_offset(builder.split(logits, time), count)
        with builder.use_label("scores"):
            score = builder.call(
                lambda x, token: Categorical(logits=x).log_prob(token), logits, builder.split(scored.tokens, time)
            )
        return partition(Categorical(logits=np.zeros(1)))[1], (logits,), [offset], score

    def _call(self, label: str, step: AbstractSequence, method: Callable[..., Any], *args: Any) -> Any:
        """Emits `method(distribution, *args)`."""
        with self.binder.use_label(label):
            return self.binder.call(lambda xs, *a: method(step.distribution.fill(xs), *a), step.parameters, *args)

    def _add_dependency(self, slot: Slot, step: AbstractSequence, lags: int | None = None) -> Slot:
        """`slot`, with a dependency on the tokens at these `lags` from its step, or by default on all of them."""
        outer = len(step.times)
        dep = Dependency(step.index, frozenset(), (1,) * outer + (lags or _SO_FAR,), outer + (lags is not None))
        return self.binder.emit_like(DependsOn, [slot], None, frozenset([dep]))[0]

    def _add_check(self, step: AbstractSequence, cause: str, flag: Slot, *, fresh: bool = False) -> None:
        builder = self.binder
        builder.checks.append(
            RuntimeCheck(f"Site {step.name!r}: {cause}.", builder.select_or(flag, False), step.index, fresh=fresh)
        )


def _pad_and_mask(sequences: TokenSequence, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
    return sequences.padded(tokens), sequences.mask(tokens)


def _check_tokens(
    sequences: TokenSequence, tokens: jax.Array, mask: jax.Array, log_probs: jax.Array, given: list[jax.Array]
) -> dict[str, jax.Array]:
    checks = {**sequences._faults(), _UNDEFINED: jnp.isnan(log_probs).any()}
    if given:
        checks[_UNKNOWN] = ((tokens < 0) | (tokens >= sequences.vocabulary)).any()
        checks[IMPOSSIBLE_SAMPLE] = (mask & ~jnp.isfinite(given[1] if given[1:] else log_probs)).any()
        checks[_UNDEFINED] &= ~checks[_UNKNOWN]
    return checks


def _exceeds_tolerance(
    tolerance: tuple[float, float], decoded: Decoded, log_probs: jax.Array, mask: jax.Array
) -> jax.Array:
    """Whether the log-probabilities from sampling and scoring differ by more than `tolerance` at some token."""
    scored = jax.lax.stop_gradient(log_probs).astype(decoded.log_probs.dtype)
    close = jnp.abs(scored - decoded.log_probs) <= tolerance[0] + tolerance[1] * decoded.sizes
    return (mask & ~close & ~jnp.isnan(scored)).any()  # a NaN in scoring has its own check


def _greedy_exceeds_tolerance(tolerance: tuple[float, float], sequences: TokenSequence) -> jax.Array:
    """`_exceeds_tolerance` for the likeliest tokens. It needs no key, so an exact estimate stays free of randomness."""
    sequences = jax.lax.stop_gradient(sequences)
    decoded = sequences.decode(None)
    tokens = sequences.padded(decoded.tokens)
    return _exceeds_tolerance(
        tolerance, decoded, sequences.scores(sequences.features(tokens), tokens)[0], sequences.mask(tokens)
    )
