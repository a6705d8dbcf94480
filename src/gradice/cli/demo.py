"""`gradice demo`: trains the VAE, and compares it with independent pixels on held-out images."""

import os
import sys
import zlib
from pathlib import Path
from typing import Any

import jax
import numpy as np

from gradice.cli.image_dataset import BATCH_SIZE, ImageDataset
from gradice.cli.vae import ESTIMATORS, OPTIMIZER, VAE, negative_elbo
from gradice.core.errors import ArgumentError
from gradice.core.extras import MissingExtraError, import_extra
from gradice.train.callbacks import Callback
from gradice.train.metrics.history import History
from gradice.train.trainer import Trainer
from gradice.transforms.jit import jit

DEFAULT_OUTPUT_DIRECTORY = Path("gradice-demo")
PLOTTED_IMAGE_COUNT = 10


class _ResumeReporter(Callback):
    def on_start(self, trainer: Trainer) -> None:
        if trainer.step:
            print(f"Resuming from step {trainer.step:,}.", flush=True)


def run_demo(*, data: str | None, estimator: str, steps: int, seed: int, out: Path | None) -> None:
    dataset = ImageDataset.load(data)
    config = {"estimator": estimator, "data": f"{zlib.crc32(dataset.train.data):08x}"}
    if out is None:  # a directory contains one run, so each other choice of settings gets its own
        is_default = (data, estimator, seed) == (None, next(iter(ESTIMATORS)), 0)
        out = (
            DEFAULT_OUTPUT_DIRECTORY
            if is_default
            else DEFAULT_OUTPUT_DIRECTORY / f"{estimator}-seed{seed}-{config['data']}"
        )
    if os.path.lexists(out / "demo.png") and not any(out.glob("checkpoint-*.safetensors")):
        raise ArgumentError(
            f"The demo would overwrite {str(out / 'demo.png')!r}, which it did not write. Move it away, or choose "
            "another --out."
        )
    model = VAE(dataset.compute_pixel_means(), jax.random.key(seed))
    estimator_instance = ESTIMATORS[estimator]()
    height, width = dataset.shape
    print(
        f"A VAE with {model.prior_logits.shape[0]} binary latents, on {len(dataset.train):,} images of "
        f"{height}x{width} pixels, with {type(estimator_instance).__name__}.",
        flush=True,
    )

    trainer = Trainer(
        negative_elbo, model, OPTIMIZER, estimators={"z": estimator_instance}, directory=out, seed=seed, config=config
    )
    try:
        history = trainer.fit(
            dataset.train,
            steps=steps,
            batch_size=BATCH_SIZE,
            validation=[dataset.held_out],
            validate_every=500,
            checkpoint_every=500,
            callbacks=[_ResumeReporter()],
        )
    except KeyboardInterrupt as interrupt:
        interrupt.add_note(f"The same command resumes from step {trainer.step:,}.")
        raise
    if trainer.step > steps:  # the directory's run is at a later step, and may have been stopped between validations
        history = trainer.fit(dataset.train, steps=trainer.step, batch_size=BATCH_SIZE, validation=[dataset.held_out])

    baseline = dataset.compute_baseline_log_likelihood()
    print(f"After {trainer.step:,} steps, in nats per image on {len(dataset.held_out):,} held-out images:")
    print(f"  ELBO of the VAE      {history['validation/elbo'][-1]:8.2f}")
    print(f"  independent pixels   {baseline:8.2f}")
    try:
        _save_figure(out / "demo.png", model, dataset, history, baseline)
    except MissingExtraError as error:
        print(f"No figure was saved. {error}", file=sys.stderr)
    except OSError as error:
        raise ArgumentError(f"Could not write {str(out / 'demo.png')!r}: {error.strerror}.") from error
    else:
        print(f"The learning curve, reconstructions and samples are in {out / 'demo.png'}")


def _reconstruct_and_sample(model: VAE, images: Any, key: jax.Array) -> tuple[Any, Any]:
    posterior_key, prior_key = jax.random.split(key)
    codes = model.posterior(images).sample(posterior_key)
    return model.likelihood(codes).mean, model.likelihood(
        model.prior().sample(prior_key, (2 * PLOTTED_IMAGE_COUNT,))
    ).mean


def _save_figure(path: Path, model: VAE, dataset: ImageDataset, history: History, baseline: float) -> None:
    # A bare Figure needs no display, where pyplot would look for one.
    figure = import_extra("matplotlib.figure", "plot").Figure(figsize=(12, 4.5), layout="constrained")
    axes = figure.subplot_mosaic(
        [["curve", "originals"], ["curve", "reconstructions"], ["curve", "samples"]], height_ratios=[1, 1, 2]
    )

    curve = axes["curve"]
    history.plot("elbo", ax=curve, points=200)
    curve.axhline(baseline, color="grey", linestyle="--")
    curve.legend(curve.lines, ["training", "held out", "independent pixels"], loc="lower right")
    curve.set(title="ELBO", ylabel="nats per image")

    originals = dataset.held_out[:PLOTTED_IMAGE_COUNT]
    reconstructions, samples = jit(_reconstruct_and_sample)(model, originals, jax.random.key(0))
    for name, title, images in [
        ("originals", "Held-out images, binarised", originals),
        ("reconstructions", "Their reconstructions", reconstructions),
        ("samples", "Samples from the prior (pixel means)", samples),
    ]:
        axes[name].imshow(_tile_images(np.reshape(images, (-1, *dataset.shape))), cmap="gray_r", vmin=0, vmax=1)
        axes[name].set(title=title, xticks=[], yticks=[], frame_on=False)
    figure.savefig(path, dpi=110)


def _tile_images(images: np.ndarray) -> np.ndarray:
    padded = np.pad(images, [(0, -len(images) % PLOTTED_IMAGE_COUNT), (1, 1), (1, 1)])
    return np.block([list(row) for row in padded.reshape(-1, PLOTTED_IMAGE_COUNT, *padded.shape[1:])])
