"""`gradice compare`: the table of `gd.compare`, for the demo's VAE or for a user's program."""

import math
from collections.abc import Callable
from typing import Any

import jax

from gradice.cli.image_dataset import BATCH_SIZE, ImageDataset
from gradice.cli.targets import TargetError, load_function
from gradice.cli.vae import OPTIMIZER, VAE, WARM_UP_STEPS, negative_elbo
from gradice.core.checks import check_signature
from gradice.core.context import Context
from gradice.diagnostics.compare import compare
from gradice.estimators.antithetic.disarm import DisARM
from gradice.train.trainer import Trainer

COMPARED_IMAGE_COUNT = 10


def run_compare(*, target: str | None, data: str | None, steps: int | None, draws: int | None, seed: int) -> None:
    if target is None:
        print(_compare_on_vae(ImageDataset.load(data), WARM_UP_STEPS if steps is None else steps, draws, seed))
    elif (data, steps) != (None, None):
        raise TargetError("--data and --steps are for the demo's VAE, and do not go with MODULE:FUNCTION.")
    else:
        program, args = _load_program(target)
        print(compare(program, *args, key=jax.random.key(seed), draws=draws))


def _compare_on_vae(dataset: ImageDataset, steps: int, draws: int | None, seed: int) -> Any:
    model_key, key = jax.random.split(jax.random.key(seed))
    model, images = VAE(dataset.compute_pixel_means(), model_key), dataset.held_out[:COMPARED_IMAGE_COUNT]
    print(f"The gradient of the VAE's encoder on {len(images)} images, after {steps:,} steps of training.", flush=True)
    # A new model's decoder hardly uses the latents, which would understate every estimator's variance.
    trainer = Trainer(negative_elbo, model, OPTIMIZER, estimators={"z": DisARM()}, seed=seed)
    trainer.fit(dataset.train, steps=steps, batch_size=BATCH_SIZE)
    kwargs = {"context": Context(WARM_UP_STEPS)}
    return compare(negative_elbo, model, images, key=key, draws=draws, seconds=math.inf, wrt="encoder", kwargs=kwargs)


def _load_program(target: str) -> tuple[Callable[..., Any], list[Any]]:
    function = load_function(target)
    check_signature(function, (), f"{target!r}, which is to return a program and its arguments,", TargetError)
    result = function()
    if not (isinstance(result, tuple | list) and len(result) > 1 and callable(result[0])):
        raise TargetError(f"{target!r} must return a program and its arguments, as in `return elbo, (model, images)`.")
    program, *args = result
    return program, list(args[0]) if len(args) == 1 and type(args[0]) in (tuple, list) else args
