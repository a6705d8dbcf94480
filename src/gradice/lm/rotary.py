"""Rotary positions (Su et al. 2021), and the scalings that extend them to a longer context.

Features i and i + size/2 of a head form a pair, which is rotated by the angle position · θ^(−2i/size). Each scaling
divides the low frequencies by a factor and leaves the high ones. They differ in the boundary between the two.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

RopeSettings = Mapping[str, Any]


def _compute_llama3_ramp(frequencies: np.ndarray, settings: RopeSettings) -> np.ndarray:
    rotation_counts = frequencies * settings["original_max_position_embeddings"] / (2 * math.pi)
    return np.interp(rotation_counts, [settings["low_freq_factor"], settings["high_freq_factor"]], [1, 0])


def _compute_yarn_ramp(frequencies: np.ndarray, settings: RopeSettings) -> np.ndarray:
    """Peng et al. 2023."""
    pair_count = len(frequencies)

    def find_pair_index(rotation_count: float) -> float:
        wavelength = settings["original_max_position_embeddings"] / rotation_count
        return pair_count * math.log(wavelength / (2 * math.pi), settings["rope_theta"])

    first, last = find_pair_index(settings.get("beta_fast") or 32), find_pair_index(settings.get("beta_slow") or 1)
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pair_count - 1)
    return np.clip((np.arange(pair_count) - first) / (last - first or 1e-3), 0, 1)


def _compute_yarn_gain(factor: float, settings: RopeSettings) -> float:
    def compute_gain(coefficient: float) -> float:
        return 1 + 0.1 * coefficient * math.log(max(factor, 1))

    if settings.get("attention_factor") is not None:
        return settings["attention_factor"]
    numerator, denominator = settings.get("mscale"), settings.get("mscale_all_dim")
    return compute_gain(numerator) / compute_gain(denominator) if numerator and denominator else compute_gain(1)


def _compute_longrope_gain(factor: float, settings: RopeSettings) -> float:
    """Ding et al. 2024."""
    if settings.get("attention_factor") is not None:
        return settings["attention_factor"]
    return math.sqrt(1 + math.log(max(factor, 1), settings["original_max_position_embeddings"]))


_GAINS = {"yarn": _compute_yarn_gain, "longrope": _compute_longrope_gain}

# For each `rope_type`, the interpolation weight of each frequency: 0 leaves it, and 1 divides it by the factor.
SCALINGS: dict[str, Callable[[np.ndarray, RopeSettings], Any]] = {
    "default": lambda frequencies, settings: 0,
    "linear": lambda frequencies, settings: 1,
    "llama3": _compute_llama3_ramp,
    "yarn": _compute_yarn_ramp,
    "longrope": lambda frequencies, settings: 0,  # within the original length, where `short_factor` applies instead
}


class Rotation(NamedTuple):
    """Rotates queries or keys of shape `(tokens, heads, size)`. Features beyond the pairs are unchanged."""

    cos: jax.Array
    sin: jax.Array

    def __call__(self, x: jax.Array) -> jax.Array:
        pair_count = self.cos.shape[-1]
        a, b, unrotated = jnp.split(x, [pair_count, 2 * pair_count], -1)
        return jnp.concatenate([a * self.cos - b * self.sin, b * self.cos + a * self.sin, unrotated], -1)


@dataclass(frozen=True)
class Rotary:
    """The angle by which each pair rotates from one position to the next, and a factor on the result."""

    frequencies: tuple[float, ...]
    gain: float

    @classmethod
    def from_settings(cls, settings: RopeSettings, head_size: int, max_length: int) -> "Rotary":
        size, rope_type = int(head_size * (settings.get("partial_rotary_factor") or 1)), settings["rope_type"]
        frequencies = float(settings["rope_theta"]) ** (-np.arange(0, size, 2) / size)
        if rope_type == "longrope":
            frequencies /= np.array(settings["short_factor"])
        original_length = settings.get("original_max_position_embeddings") or max_length
        factor = settings.get("factor") or max_length / original_length
        ramp = SCALINGS[rope_type](frequencies, settings)
        gain = _GAINS[rope_type](factor, settings) if rope_type in _GAINS else 1.0
        return cls(tuple((frequencies * (1 - ramp + ramp / factor)).tolist()), gain)

    def compute_rotation(self, positions: jax.Array) -> Rotation:
        angles = jnp.outer(positions.astype(jnp.float32), jnp.array(self.frequencies, jnp.float32))[:, None]
        return Rotation(self.gain * jnp.cos(angles), self.gain * jnp.sin(angles))
