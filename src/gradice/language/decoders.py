"""The protocol of a decoder, which `gd.generate` samples tokens from, and the checks that a decoder conforms to it."""

from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import jax
import jax.numpy as jnp
import numpy as np

from gradice.core.arrays import is_float
from gradice.core.errors import ArgumentError
from gradice.core.text import format_type
from gradice.core.tracing import jaxprs
from gradice.core.tracing.traced_functions import Closure, trace_closure
from gradice.distributions.sequences import Prompt


@runtime_checkable
class Decoder(Protocol):
    """A model that reads tokens and predicts the next one. Any object with these two methods is a decoder.

    Both methods see one example, with no batch axis. They must be deterministic, and may write no variable. The *state*
    holds all that the decoder has read, such as a transformer's keys and values. It is any pytree of arrays, and
    `extend` must keep its shapes and dtypes.

    For a prompt of p tokens and an answer of n, `gd.generate` makes these calls:

        state = decoder.start(p + n - 1)
        _, state = decoder.extend(state, prompt[:-1], mask[:-1])    # once for all the samples of the prompt
        logits, state = decoder.extend(state, one_token, true)      # to sample: n times, with no derivative
        logits, _ = decoder.extend(state, n_tokens, true)           # to score: once, from the prompt's state

    The n tokens are the last of the prompt, and all but the last of the answer. Reading them together must give the
    same logits as reading them one by one. All padding is moved to the start of the prompt, where it holds valid
    tokens, so the last two calls see none.

    A transformer should write its cache at an index that counts all tokens, padding included. That index is the same
    for all examples, so the write stays one cheap slice under `vmap`. Positions must count the real tokens only.

    A decoder with a large vocabulary should also split `extend` in two:

        decoder.features(state, tokens, mask) -> (features, state)  # features is (len(tokens), width)
        decoder.head(features) -> logits                            # treats each position on its own

    Scoring and `gd.kl_penalty` then run the head on a few positions at a time, and never hold all the logits at once.
    """

    def start(self, capacity: int) -> Any:
        """A state that has read nothing, with room for `capacity` tokens."""

    def extend(self, state: Any, tokens: jax.Array, mask: jax.Array) -> tuple[jax.Array, Any]:
        """Reads more tokens.

        Args:
            state: What `start` or an earlier call returned.
            tokens: Integers, `(n,)`.
            mask: Booleans, `(n,)`. A token marked `False` is padding, and must have no effect on later logits.

        Returns:
            Logits `(n, vocabulary)`, of which row i is for the token after `tokens[i]`, and the new state.
        """


def split_decoder(what: str, decoder: Any) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """The decoder's `features` and `head`. If it lacks them, its logits serve as its features."""
    if isinstance(decoder, type) or not all(callable(getattr(decoder, m, None)) for m in ("start", "extend")):
        raise ArgumentError(
            f"{what} must have the methods start(capacity) and extend(state, tokens, mask), as gd.extend.Decoder "
            f"describes. It is {'the class' if isinstance(decoder, type) else 'of type'} "
            f"{(decoder if isinstance(decoder, type) else type(decoder)).__name__}."
        )
    if all(callable(getattr(decoder, method, None)) for method in ("features", "head")):
        return decoder.features, decoder.head
    return decoder.extend, lambda logits: logits


def compute_prompt_state(what: str, decoder: Decoder, prompt: Prompt, length: int) -> Any:
    """The state once the prompt is read, but for its last token. That one is read with the answer."""
    state = decoder.start(len(prompt.tokens) + length - 1)
    if len(prompt.tokens) > 1:
        state = as_pair(what, split_decoder(what, decoder)[0](state, prompt.tokens[:-1], prompt.mask[:-1]))[1]
    for path, leaf in jax.tree.leaves_with_path(state):
        if not isinstance(leaf, jax.Array | np.ndarray | np.generic | int | float):
            raise ArgumentError(
                f"{what} must keep only arrays in its state, but state{jax.tree_util.keystr(path)} is of type "
                f"{type(leaf).__name__}."
            )
    return state


def trace_scoring(
    what: str, features: Callable[..., Any], head: Callable[..., Any], length: int, *first: Any
) -> tuple[Closure, Closure]:
    """Traces `features(*first, tokens, mask)` for a whole answer, and `head` for one position of it."""

    def read(*args: Any) -> Any:
        description = as_pair(what, features(*args, jnp.ones(length, bool)))[0]
        for leaf in jax.tree.leaves(description):
            if jnp.shape(leaf)[:1] != (length,):
                raise ArgumentError(
                    f"{what} must give one row for each token, but for {length} tokens it gave {format_type(leaf)}."
                )
        return description

    whole = trace_method(what, read, *first, jax.ShapeDtypeStruct((length,), get_token_dtype()))
    row = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape[1:], x.dtype), whole.result)
    return whole, trace_method(what, lambda row: get_single_row(what, head(jax.tree.map(lambda x: x[None], row))), row)


def trace_method(what: str, function: Callable[..., Any], *like: Any) -> Closure:
    closure = trace_closure(function, *like)
    if jaxprs.has_statements(closure.jaxpr):
        raise ArgumentError(
            f"{what} draws random numbers or calls another statement, so sampling and scoring would see different "
            "models. If it has dropout, call its eval() first. Draw anything else before it, and pass that in."
        )
    return closure


def as_pair(what: str, result: Any) -> tuple[Any, Any]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise ArgumentError(f"{what} must return a pair from extend: the logits, and then the new state.")
    return result[0], result[1]


def get_single_row(what: str, logits: Any) -> jax.Array:
    if not isinstance(logits, jax.Array | np.ndarray) or not is_float(logits) or logits.shape[:-1] != (1,):
        description = format_type(logits) if hasattr(logits, "shape") else f"a {type(logits).__name__}"
        raise ArgumentError(
            f"{what} must give logits as floats (tokens, vocabulary). For one token it gave {description}."
        )
    return jnp.asarray(logits)[0]


def check_state_type(what: str, before: Any, after: Any) -> None:
    old, new = (
        {jax.tree_util.keystr(p): format_type(x) for p, x in jax.tree.leaves_with_path(s)} for s in (before, after)
    )
    changes = [
        f": state{path} went from {old.get(path, 'nothing')} to {new.get(path, 'nothing')}"
        for path in old | new
        if old.get(path) != new.get(path)
    ]
    if changes or len({jax.tree.structure(before), jax.tree.structure(after)}) > 1:
        raise ArgumentError(
            f"{what} changed the type of its state when it read one token{''.join(changes[:1])}. Make every array at "
            "its full size and final dtype in start(capacity), and write into it."
        )


def get_token_dtype() -> Any:
    return jax.dtypes.canonicalize_dtype(int)
