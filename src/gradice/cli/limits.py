"""The limits on the size of a step of `gradice tune`. Those of single flags are in the parser."""

import contextlib
import math
import os
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from gradice.cli.prompts import PromptDataset
from gradice.cli.settings import TuningSettings
from gradice.core.errors import ArgumentError
from gradice.lm.layers import Dense
from gradice.lm.transformer import Transformer

MAX_COMPLETIONS_PER_STEP = 2**18

_MEMORY_ADVICE = (
    "Lower --batch-size, --samples, --max-tokens or --rank, shorten the longest prompt, or add --recompute. "
    "--gradient-accumulation-steps makes up for a lower --batch-size."
)
_FLOAT32_BYTES = 4


def check_settings(settings: TuningSettings) -> None:
    """Rejects flags that are valid alone, and not together."""
    if settings.method == "rloo" and settings.update_count != 1:
        raise ArgumentError("--updates needs --method ppo or grpo, which clip, since it reuses the completions.")
    if (completion_count := settings.prompts_per_step * settings.samples) > MAX_COMPLETIONS_PER_STEP:
        raise ArgumentError(
            f"--batch-size times --samples times --gradient-accumulation-steps is {completion_count:,} completions in "
            f"a step, over the limit of {MAX_COMPLETIONS_PER_STEP:,}. Lower one of them."
        )


def check_memory(model: Transformer, dataset: PromptDataset, settings: TuningSettings, *, shard: bool) -> None:
    """Rejects a step that certainly does not fit, since the system may kill a process that tries, with no message."""
    required, available = _estimate_min_bytes(model, dataset, settings), _get_memory_bytes(shard=shard)
    if required > available:
        raise ArgumentError(
            f"A step needs at least {required / 2**30:,.1f} GiB of memory, over this machine's limit of "
            f"{available / 2**30:,.1f} GiB. {_MEMORY_ADVICE}"
        )


@contextlib.contextmanager
def report_memory_errors() -> Iterator[None]:
    """Replaces a failed allocation by an error that names the flags to lower."""
    try:
        yield
    except (MemoryError, RuntimeError, ValueError) as error:
        if not isinstance(error, MemoryError) and not any(
            marker in str(error) for marker in ("RESOURCE_EXHAUSTED", "Out of memory")
        ):
            raise
        raise ArgumentError(f"Tuning ran out of memory. {_MEMORY_ADVICE}") from error


def _estimate_min_bytes(model: Transformer, dataset: PromptDataset, settings: TuningSettings) -> int:
    """Returns a lower bound: the trained weights with Adam's moments, the key-value cache, and one row of logits."""
    if settings.rank:
        shapes = [module.weight.shape for module in vars(model.layers).values() if isinstance(module, Dense)]
        trained_size = settings.rank * sum(layers * (inputs + outputs) for layers, inputs, outputs in shapes)
    else:
        trained_size = sum(math.prod(weight.shape) for weight in set(model.vars().values()))
    completion_count = settings.batch_size * settings.samples
    token_count = (
        settings.batch_size * dataset.get_max_length(dataset.training) + completion_count * settings.max_tokens
    )
    cache_bytes = 2 * token_count * math.prod(model._cache_shape) * jnp.dtype(settings.dtype).itemsize
    return cache_bytes + _FLOAT32_BYTES * (3 * trained_size + completion_count * model.unembedding.shape[1])


def _get_memory_bytes(*, shard: bool) -> float:
    """Returns the memory of the devices that the run uses, or infinity where the system does not report it."""
    if jax.default_backend() != "cpu":
        devices = jax.devices() if shard else jax.devices()[:1]
        return sum((device.memory_stats() or {}).get("bytes_limit", math.inf) for device in devices)
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if hasattr(os, "sysconf") else math.inf
