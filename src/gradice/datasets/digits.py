"""The packaged data set."""

import gzip
import io
from importlib import resources

import numpy as np


def digits() -> tuple[np.ndarray, np.ndarray]:
    """Returns the UCI handwritten digits of Alpaydin and Kaynak (1998).

    Returns:
        The 8 × 8 images, float32 of shape (1797, 64) from 0 to 1, and their labels, int32 of shape (1797,).
    """
    compressed = (resources.files("gradice.datasets") / "data" / "digits.csv.gz").read_bytes()
    table = np.loadtxt(io.BytesIO(gzip.decompress(compressed)), delimiter=",", dtype=np.float32)
    return table[:, :-1] / 16, table[:, -1].astype(np.int32)
