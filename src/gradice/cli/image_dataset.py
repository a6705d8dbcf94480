"""The images that the command trains on and holds out."""

from dataclasses import dataclass

import numpy as np

from gradice.datasets.digits import digits
from gradice.datasets.images import load_images

BATCH_SIZE = 100


@dataclass(frozen=True)
class ImageDataset:
    """Flat images: greyscale for training, and binary for evaluation. The split does not depend on the run's seed."""

    train: np.ndarray
    held_out: np.ndarray
    shape: tuple[int, ...]

    @classmethod
    def load(cls, path: str | None) -> "ImageDataset":
        images = digits()[0].reshape(-1, 8, 8) if path is None else load_images(path)
        generator = np.random.RandomState(0)  # its stream is frozen, so a run resumes under any NumPy
        flat = images.reshape(len(images), -1)[generator.permutation(len(images))]
        training_count = len(images) - min(len(images) // 7, 5000)
        train, held_out = np.split(
            flat, [training_count // BATCH_SIZE * BATCH_SIZE or training_count]
        )  # a short batch would compile too
        return cls(train, (generator.random_sample(held_out.shape) < held_out).astype(np.float32), images.shape[1:])

    def compute_pixel_means(self) -> np.ndarray:
        """Returns the mean of each pixel, with Laplace smoothing."""
        return ((self.train.sum(0, dtype=np.float64) + 1) / (len(self.train) + 2)).astype(np.float32)

    def compute_baseline_log_likelihood(self) -> float:
        """Returns the mean log-likelihood of a held-out image under independent pixels."""
        means = self.compute_pixel_means()
        return float(np.log(np.where(self.held_out, means, 1 - means)).sum(1).mean())
