"""Turns on JAX's persistent compilation cache, so that a repeated command does not compile again."""

import contextlib
import os
from pathlib import Path

import jax


def enable_compilation_cache() -> None:
    """Uses `gradice/jax` in the user's cache directory. JAX's own environment variables take precedence."""
    defaults: dict[str, object] = {
        "jax_persistent_cache_min_compile_time_secs": 0.0,  # loading a model runs many small computations
        "jax_remove_custom_partitioning_ptr_from_cache_key": True,  # cuDNN attention has such a per-process pointer
    }
    if jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir is None:
        with contextlib.suppress(OSError, RuntimeError):  # without a writable home directory there is no cache
            directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "gradice", "jax")
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            defaults["jax_compilation_cache_dir"] = str(directory)
    for name, value in defaults.items():
        if name.upper() not in os.environ:
            jax.config.update(name, value)
