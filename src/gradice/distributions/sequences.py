"""The distribution of the tokens that a decoder writes after a prompt.

It is sampled one token at a time, with a cache and no derivative. It is scored in one pass over all the tokens.
"""

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from gradice.core.arrays import widen
from gradice.core.errors import EstimatorError
from gradice.distributions.base import Distribution
from gradice.distributions.categorical import Categorical, sample_indices

MOST_OUTCOMES = 100_000  # beyond this many sequences, they are not listed
_LOGITS_AT_ONCE = 2**19  # for one example, on a device that does not report its memory, such as a CPU
# On an accelerator, a float32 chunk of logits for 64 examples then takes 1/32 of the memory.
_DEVICE_BYTES_PER_LOGIT = 2**13
_ONE_GROUP = 128  # the most tokens to choose among in one go


class Prompt(NamedTuple):
    """A prompt's tokens, and a mask that is false for padding. All the padding is at the start."""

    tokens: jax.Array
    mask: jax.Array


class Decoded(NamedTuple):
    """What the decoding loop gives for each token.

    Attributes:
        tokens: The tokens. After a stop token they are junk.
        log_probs: Their log-probabilities, as the loop saw them.
        sizes: How large the logits were that decided each log-probability. Rounding errors are in proportion.
    """

    tokens: jax.Array
    log_probs: jax.Array
    sizes: jax.Array


class TokenSequence(Distribution):
    """Sequences of `length` tokens that end at their first stop token, and repeat `stop[0]` after it.

    Args:
        prompt: What the decoder has been given.
        state: The decoder's state once it has read all of the prompt but the last token.
        step: Maps a state and one token to the logits of the next, and the new state.
        features: Maps `length` tokens that follow the state to their features, in one pass.
        head: Maps the features of one position to logits.
        temperature: The logits are divided by it.
        stop: The stop tokens, if there are any.
    """

    def __init__(
        self,
        prompt: Prompt,
        state: Any,
        step: Callable[..., Any],
        features: Callable[..., Any],
        head: Callable[..., Any],
        temperature: jax.Array | None,
        length: int,
        vocabulary: int,
        stop: tuple[int, ...],
    ) -> None:
        self._prompt, self._state, self._step, self._features, self._head = prompt, state, step, features, head
        self._temperature, self.length, self.vocabulary, self.stop = temperature, length, vocabulary, stop

    # Sampling

    def sample(self, key: jax.Array, shape: tuple[int, ...] = ()) -> jax.Array:
        """Draws tokens of shape `(*shape, length)`."""
        if shape:
            return jax.vmap(lambda key: self.sample(key, shape[1:]))(jax.random.split(key, shape[0]))
        return self.padded(self.decode(key).tokens)

    @property
    def mode(self) -> jax.Array:
        """The likeliest token at each step. That need not be the likeliest sequence."""
        return self.padded(self.decode(None).tokens)

    def decode(self, key: jax.Array | None) -> Decoded:
        """Draws one token after another, or without a key takes the likeliest, until every example has stopped."""
        fixed = jax.lax.stop_gradient(self)
        keys = None if key is None else jax.random.split(key, (self.length, 2))

        def going(carry: Any) -> jax.Array:
            t, stopped, *_ = carry
            return (t < self.length) & _in_any_example(~stopped) if self.stop else t < self.length

        def advance(carry: Any) -> Any:
            t, stopped, token, state, decoded = carry
            logits, state = fixed._step(state, token)
            logits = fixed._tempered(logits)
            choice = Categorical(logits=logits)
            token = (choice.mode if keys is None else _draw(keys[t], choice._compute_mass())).astype(token.dtype)
            entries = token, choice.log_prob(token), jnp.maximum(jnp.abs(logits.max()), jnp.abs(logits[token]))
            decoded = Decoded(*(_put(xs, x, t) for xs, x in zip(decoded, entries, strict=True)))
            return t + 1, stopped | self._stops(token), token, state, decoded

        last = fixed._prompt.tokens[-1]
        empty = Decoded(jnp.zeros(self.length, last.dtype), jnp.zeros(self.length), jnp.zeros(self.length))
        return jax.lax.while_loop(going, advance, (np.uint32(0), np.False_, last, fixed._state, empty))[-1]

    def mask(self, tokens: jax.Array) -> jax.Array:
        """True up to and including the first stop token."""
        if not self.stop:
            return jnp.ones(self.length, bool)
        stops = self._stops(tokens)
        return (jnp.arange(self.length) <= jnp.argmax(stops)) | ~stops.any()

    def padded(self, tokens: jax.Array) -> jax.Array:
        """`tokens`, with `stop[0]` in every place after the first stop token."""
        return jnp.where(self.mask(tokens), tokens, self.stop[0]) if self.stop else tokens

    def _stops(self, tokens: jax.Array) -> jax.Array:
        return functools.reduce(jnp.logical_or, (tokens == stop for stop in self.stop), jnp.zeros(tokens.shape, bool))

    def _tempered(self, logits: jax.Array) -> jax.Array:
        logits = widen(logits)
        if self._temperature is None:
            return logits
        infinite = jnp.isinf(logits)  # which would make the derivative by the temperature NaN
        return jnp.where(infinite, logits, jnp.where(infinite, 0, logits) / self._temperature.astype(logits.dtype))

    # Scoring

    def log_prob(self, value: ArrayLike) -> jax.Array:
        """The log-probability of one whole sequence."""
        tokens = self.padded(jnp.asarray(value))
        return self.scores(self.features(tokens), tokens)[0].sum()

    def features(self, tokens: jax.Array) -> Any:
        """For each of `tokens`, the features from which it was predicted."""
        return self._features(self._inputs(tokens))

    def logits(self, features: Any, tokens: jax.Array) -> jax.Array:
        """All the logits, `(length, vocabulary)`, with zeros after the stop."""
        return jax.vmap(functools.partial(self._live_logits, self._head))(features, self.mask(tokens))

    def scores(self, features: Any, tokens: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Each token's log-probability, and the entropy of the distribution that it came from. Both end in zeros."""

        def score(features: Any, token: jax.Array, live: jax.Array) -> tuple[jax.Array, jax.Array]:
            choice = Categorical(logits=self._live_logits(self._head, features, live))
            return jnp.where(live, choice.log_prob(token), 0), jnp.where(live, choice.entropy(), 0)

        return self._at_each_position(score, features, tokens, self.mask(tokens))

    def divergences(self, features: Any, tokens: jax.Array, reference: "Reference") -> jax.Array:
        """For each position, the KL divergence of the next token's distribution from that of `reference`."""
        reference = jax.lax.stop_gradient(reference)  # but not the temperature, which both sides share

        def divergence(ours: Any, theirs: Any, live: jax.Array) -> jax.Array:
            p = Categorical(logits=self._live_logits(self._head, ours, live))
            return p.kl(Categorical(logits=self._live_logits(reference.head, theirs, live)))

        theirs = reference.features(self._prompt, self._inputs(tokens))
        return self._at_each_position(divergence, features, theirs, self.mask(tokens))

    def _inputs(self, tokens: jax.Array) -> jax.Array:
        """The token before each of `tokens`."""
        return jnp.concatenate([self._prompt.tokens[-1:], tokens[:-1]])

    def _live_logits(self, head: Callable[..., Any], features: Any, live: jax.Array) -> jax.Array:
        logits = self._tempered(head(features))
        return jnp.where(live, logits, 0) if self.stop else logits  # after the stop a decoder may rule everything out

    def _at_each_position(self, function: Callable[..., Any], *columns: Any) -> Any:
        """Maps `function` over the positions. If their logits are many, it takes a few at a time and keeps none."""
        most = max(_get_max_chunk_logits() // self.vocabulary, 1)
        if self.length <= most:
            return jax.vmap(function)(*columns)
        chunks = -(-self.length // most)
        recomputed = jax.checkpoint(lambda row: function(*row), prevent_cse=False)
        return jax.lax.map(recomputed, columns, batch_size=-(-self.length // chunks))

    # Listing

    @property
    def outcomes(self) -> jax.Array | None:
        """Every sequence, `(n, length)`, or `None` if there are over 100,000."""
        others = self.vocabulary - len(self.stop)
        counts = itertools.accumulate(len(self.stop) * others**t for t in range(self.length))
        if any(count + others ** (t + 1) > MOST_OUTCOMES for t, count in enumerate(counts)):
            return None
        words = [token for token in range(self.vocabulary) if token not in self.stop]
        stopped = [
            (*start, stop, *self.stop[:1] * (self.length - t - 1))
            for stop in self.stop
            for t in range(self.length)
            for start in itertools.product(words, repeat=t)
        ]
        return jnp.asarray(np.array([*stopped, *itertools.product(words, repeat=self.length)]), self._like().dtype)

    @property
    def batch_shape(self) -> tuple[int, ...]:
        """`()`, since a whole sequence is one outcome."""
        return ()

    def _like(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.length,), self._prompt.tokens.dtype)

    def _faults(self) -> dict[str, jax.Array]:
        return {"its prompt is all padding, so the decoder has nothing to continue": ~self._prompt.mask[-1]}


class Reference(NamedTuple):
    """A second decoder. `features` maps a `Prompt` and the tokens to score to features, and `head` is as above."""

    features: Callable[..., Any]
    head: Callable[..., Any]


def _get_max_chunk_logits() -> int:
    """Returns how many logits of one example are computed at a time."""
    memory_bytes = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    return max(memory_bytes // _DEVICE_BYTES_PER_LOGIT, _LOGITS_AT_ONCE)


def _draw(keys: jax.Array, mass: jax.Array) -> jax.Array:
    """A token in proportion to `mass`. Choosing a group and then a token in it spares making noise for every token."""
    if len(mass) <= _ONE_GROUP:
        return sample_indices(keys[0], mass)
    size = 2 ** math.ceil(math.log2(len(mass)) / 2)
    groups = jnp.pad(mass, (0, -len(mass) % size)).reshape(-1, size)
    group = sample_indices(keys[0], groups.sum(1))
    return group * size + sample_indices(keys[1], groups[group])


def _put(xs: jax.Array, x: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_update_index_in_dim(xs, x.astype(xs.dtype), index, 0)


@jax.custom_batching.custom_vmap
def _in_any_example(flag: jax.Array) -> jax.Array:
    """`flag`, or under `vmap` whether it is true for any example.

    A loop whose condition differs between examples would select between its old and new caches at every step.
    """
    return flag


@_in_any_example.def_vmap
def _over_examples(size: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _in_any_example(flags.any()), False


def check_is_listed(name: str, distribution: Any) -> None:
    """Checks that the site `name`, which generates from a `TokenSequence`, has few enough outcomes to list."""
    if jax.eval_shape(lambda: distribution.outcomes) is None:
        raise EstimatorError(
            f"Site {name!r} can generate more than {MOST_OUTCOMES:,} different sequences, which are too many to list "
            "or to sum over. Use Score or PPO there, outside any gd.marginalize."
        )
