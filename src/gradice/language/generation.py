"""`gd.generate` and `gd.kl_penalty`: a sequence of tokens as one site, and its divergence from a reference."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradice.core.arrays import is_float, widen
from gradice.core.checks import as_count, as_real, as_scalar, as_setting, check_positive
from gradice.core.errors import ArgumentError
from gradice.core.pytrees import Treedef, partition
from gradice.core.text import format_type
from gradice.core.tracing import jaxprs
from gradice.core.tracing.markers import Marker, bind_marker
from gradice.core.tracing.traced_functions import Closure
from gradice.distributions.sequences import Prompt, Reference, TokenSequence
from gradice.estimators.base import Estimator
from gradice.language.decoders import (
    Decoder,
    as_pair,
    check_state_type,
    compute_prompt_state,
    get_single_row,
    get_token_dtype,
    split_decoder,
    trace_method,
    trace_scoring,
)
from gradice.language.drawn import Drawn
from gradice.language.names import check_name
from gradice.language.sites import Sample, describe_site

# Sampling and scoring add the same numbers in different orders. Their log-probabilities may differ by this many of the
# dtype's rounding errors in a logit, and always by this small fraction of the logit.
_ROUNDING_ERROR_COUNT = 8
_MIN_RELATIVE_TOLERANCE = 5e-4


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Generation:
    """What `gd.generate` returns. For one example, each array has the shape `(length,)`.

    Attributes:
        tokens: The tokens. Every position after the first stop token holds `stop`, or the first of several.
        mask: True up to and including the first stop token.
        log_probs: The log-probability of each token given those before it, or 0 where `mask` is false.
        entropy: The entropy in nats of the distribution that each token came from, or 0 where `mask` is false.
    """

    tokens: jax.Array
    mask: jax.Array
    log_probs: jax.Array
    entropy: jax.Array
    _prompt_length: int = field(default=0, repr=False, metadata={"static": True})
    _vocabulary: int = field(default=0, repr=False, metadata={"static": True})


@dataclass(frozen=True, eq=False)
class Generate(Marker):
    """Its operands are those of `site`. Sampling and scoring may differ by `slack[0] + slack[1] · Decoded.sizes`."""

    function = "generate"
    name: str
    site: Sample
    slack: tuple[float, float]


@dataclass(frozen=True, eq=False)
class KLPenalty(Marker):
    """Its operands are the tokens of a `Generation`, the weight, and the arrays of `reference`."""

    function = "kl_penalty"
    name: str
    reference: Treedef


def generate(
    name: str,
    decoder: Decoder,
    prompt: ArrayLike,
    length: int,
    estimator: Estimator | None = None,
    *,
    prompt_mask: ArrayLike | None = None,
    stop: int | Sequence[int] | None = None,
    temperature: ArrayLike = 1.0,
    drawn: Drawn | None = None,
    tolerance: float | None = None,
) -> Generation:
    """Draws the tokens that `decoder` writes after `prompt`, for one example.

    It samples with the decoder's cache and no derivative, and then scores the whole sequence in one pass. That takes
    far less memory than `gd.sample` in a `gd.scan`. The prompt is read once for all the estimator's samples.

    Args:
        name: The site's name, unique in the program.
        decoder: Any object with the methods `start` and `extend` of `gd.extend.Decoder`.
        prompt: One or more integers, `(n,)`. For an empty prompt, give a start token.
        length: The most tokens to draw.
        estimator: `gd.Score`, which is the default, or `gd.PPO`. `gd.Enumerate` works for up to 100,000 sequences.
        prompt_mask: Booleans `(n,)` that are false for padding, which may lie anywhere in the prompt.
        stop: A token that ends the sequence, or several.
        temperature: The logits are divided by it, in sampling and in scoring alike.
        drawn: Tokens `(length,)` that were drawn elsewhere, to use in place of new ones, as for `gd.sample`. Their
            `log_prob`, if it is given, has one entry for each token. What follows the first stop token is ignored.
        tolerance: By how many nats a token's log-probability may differ between sampling and scoring. A larger
            difference fails a runtime check. The default allows for the rounding of the decoder's dtypes.

    Returns:
        A `Generation`, with `tokens`, `mask`, `log_probs` and `entropy`.
    """
    check_name(name, "generate")
    where = f"gd.generate({name!r})"
    length = as_count(length, f"The length of {where}")
    given, token = _as_prompt(where, prompt, prompt_mask), jax.ShapeDtypeStruct((), get_token_dtype())
    what = f"The decoder of {where}"
    features, head = split_decoder(what, decoder)

    def read(prompt: Prompt) -> Any:
        return compute_prompt_state(what, decoder, prompt, length)

    def advance(state: Any, token: jax.Array) -> tuple[jax.Array, Any]:
        logits, state = as_pair(what, decoder.extend(state, token[None], jnp.ones(1, bool)))
        return get_single_row(what, logits), state

    state = jax.tree.map(jnp.asarray, trace_method(what, read, given).function(given))
    step = trace_method(what, advance, state, token)
    check_state_type(what, state, step.result[1])
    traced_features, traced_head = trace_scoring(what, functools.partial(features, state), head, length)
    (vocabulary,) = step.result[0].shape
    if traced_head.result.shape != (vocabulary,):
        raise ArgumentError(
            f"{what} gives {vocabulary} logits from extend, and {traced_head.result.shape[0]} from head."
        )

    sequences = TokenSequence(
        given,
        state,
        step.function,
        traced_features.function,
        traced_head.function,
        _as_temperature(where, temperature),
        length,
        vocabulary,
        _as_stop(where, stop, vocabulary),
    )
    site, operands, tokens = describe_site(name, sequences, estimator, per_row=True)
    external_operands = [] if drawn is None else _as_drawn(where, drawn, length)
    marker = Generate(name, replace(site, drawn=len(external_operands)), _compute_tolerances(where, tolerance, step))
    floats = jax.ShapeDtypeStruct((length,), jax.eval_shape(widen, traced_head.result).dtype)
    results = bind_marker(
        marker, [*operands, *external_operands], [tokens, jax.ShapeDtypeStruct((length,), bool), floats, floats]
    )
    return Generation(*results, len(given.tokens), vocabulary)  # type: ignore[call-arg, arg-type]


def kl_penalty(name: str, y: Generation, reference: Decoder, weight: ArrayLike = 1.0) -> jax.Array:
    """Adds the cost `weight` · KL(decoder ‖ reference), the divergence between the two distributions of whole answers.

        KL = E[ Σₜ KL(pₜ ‖ qₜ) ]

    Here pₜ and qₜ are the distributions of the next token, given the tokens drawn before step t. Each term is summed
    over the whole vocabulary. Its gradient has a direct part, and a score part for the earlier tokens, which chose
    where the two decoders are compared. Both parts are included, so the gradient is unbiased.

    Args:
        name: The cost's name, unique in the program.
        y: What `gd.generate` returned.
        reference: A decoder with the same vocabulary. It reads the same prompt, at the same temperature. No gradient
            reaches it, or anything that it was made from.
        weight: A scalar, as for `gd.cost`.

    Returns:
        This sample's Σₜ KL(pₜ ‖ qₜ), without the weight, for `gd.metric`.
    """
    check_name(name, "kl_penalty")
    where = f"gd.kl_penalty({name!r})"
    if not isinstance(y, Generation) or jnp.ndim(y.tokens) != 1 or not y._prompt_length:
        raise ArgumentError(f"The second argument of {where} must be what gd.generate returned, for one example.")
    what, length = f"The reference of {where}", len(y.tokens)
    features, head = split_decoder(what, reference)

    def read(prompt: Prompt, tokens: jax.Array, mask: jax.Array) -> Any:
        return features(compute_prompt_state(what, reference, prompt, length), tokens, mask)

    prompt = Prompt(*(jax.ShapeDtypeStruct((y._prompt_length,), dtype) for dtype in (get_token_dtype(), bool)))  # type: ignore[arg-type]
    traced_features, traced_head = trace_scoring(what, read, head, length, prompt)
    if traced_head.result.shape != (y._vocabulary,):
        raise ArgumentError(f"{what} has {traced_head.result.shape[0]} tokens, where the decoder has {y._vocabulary}.")
    arrays, treedef = partition(Reference(traced_features.function, traced_head.function))
    # A plain number stays one, so that the engine can see that it is not zero.
    weight = float(weight) if isinstance(weight, int | float) else as_scalar(weight, f"The weight of {where}")
    total = jax.ShapeDtypeStruct((), y.log_probs.dtype)
    return bind_marker(KLPenalty(name, treedef), [y.tokens, weight, *arrays], [total])[0]


def _compute_tolerances(where: str, tolerance: float | None, step: Closure) -> tuple[float, float]:
    if tolerance is not None:
        if isinstance(tolerance, bool) or not isinstance(tolerance, int | float):
            raise ArgumentError(f"The tolerance of {where} must be a Python number, not {tolerance!r}.")
        check_positive(tolerance, f"The tolerance of {where}")
        return float(tolerance), 0.0
    # By default, an accelerator multiplies float32 matrices with the precision of a narrower type.
    dtypes = {{"cpu": jnp.float32, "gpu": jnp.float16}.get(jax.default_backend(), jnp.bfloat16)}
    results: list[Any] = [x.aval for equation in jaxprs.iter_live_equations(step.jaxpr) for x in equation.outvars]
    dtypes.update(aval.dtype for aval in results if is_float(aval))
    relative_tolerance = max(
        _ROUNDING_ERROR_COUNT * max(float(jnp.finfo(dtype).eps) for dtype in dtypes), _MIN_RELATIVE_TOLERANCE
    )
    return relative_tolerance, relative_tolerance


# Arguments


def _as_tokens(value: Any, what: str) -> jax.Array:
    array = as_real(value, what)
    if array.ndim != 1 or not array.size or not jnp.issubdtype(array.dtype, jnp.integer):
        raise ArgumentError(
            f"{what} must be a vector of one or more integers, not {format_type(array)}. It is for one example, so "
            "take the rows of a batch with gd.plate."
        )
    return array.astype(get_token_dtype())


def _as_prompt(where: str, prompt: Any, mask: Any) -> Prompt:
    """The prompt with its padding moved to the start, and replaced by a token that the decoder is sure to know."""
    tokens = _as_tokens(prompt, f"The prompt of {where}")
    if mask is None:
        return Prompt(tokens, jnp.ones(len(tokens), bool))
    mask = as_real(mask, f"The prompt_mask of {where}")
    if mask.shape != tokens.shape or is_float(mask):
        raise ArgumentError(
            f"The prompt_mask of {where} must hold one boolean for each of the prompt's {len(tokens)} tokens, not "
            f"{format_type(mask)}."
        )
    order = jnp.argsort(mask.astype(bool), stable=True)
    tokens, mask = tokens[order], mask.astype(bool)[order]
    return Prompt(jnp.where(mask, tokens, jnp.where(mask[-1], tokens[-1], 0)), mask)


def _as_temperature(where: str, temperature: Any) -> jax.Array | None:
    if isinstance(temperature, int | float) and temperature == 1:
        return None
    rule = "positive and finite (for the likeliest tokens, use gd.run with greedy=True)"
    return as_setting(temperature, f"The temperature of {where}", rule, lambda t: (t > 0) & (t < np.inf))


def _as_stop(where: str, stop: Any, vocabulary: int) -> tuple[int, ...]:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(stop)):
        raise ArgumentError(f"The stop tokens of {where} must be known when it is traced. Pass Python integers.")
    tokens = np.ravel(() if stop is None else sorted(stop) if isinstance(stop, set | frozenset) else stop)
    if tokens.size and not (np.issubdtype(tokens.dtype, np.integer) and 0 <= tokens.min() <= tokens.max() < vocabulary):
        raise ArgumentError(f"The stop tokens of {where} must be integers from 0 to {vocabulary - 1}, not {stop!r}.")
    return tuple(dict.fromkeys(tokens.tolist()))


def _as_drawn(where: str, drawn: Any, length: int) -> list[jax.Array]:
    if not isinstance(drawn, Drawn):
        raise ArgumentError(f"drawn= of {where} must be gd.Drawn(tokens, log_prob), not {type(drawn).__name__}.")
    arrays = [_as_tokens(drawn.value, f"What was drawn for {where}")]
    if drawn.log_prob is not None:
        arrays.append(jax.lax.stop_gradient(widen(as_real(drawn.log_prob, f"The log_prob drawn for {where}"))))
    if any(array.shape != (length,) for array in arrays):
        raise ArgumentError(
            f"{where} has a length of {length}, so the drawn tokens and their log-probabilities must each have that "
            f"many entries, not {' and '.join(map(format_type, arrays))}. Pad them after the stop token with anything."
        )
    return arrays
