"""Feeds a trainer from Grain and from PyTorch. `make test-lm` runs this, since only it can import PyTorch."""

import numpy as np
import pytest
import torch

from tests.train.models import POINTS, get_weights, make_bernoulli_trainer

grain = pytest.importorskip("grain")

EXAMPLES = np.float32(POINTS[:22])


def make_grain_dataset():
    return grain.MapDataset.source(EXAMPLES).shuffle(seed=0).batch(5)


def make_grain_iterator():
    return grain.MapDataset.source(EXAMPLES).shuffle(seed=0).repeat().batch(5).to_iter_dataset()


def make_grain_loader():
    sampler = grain.samplers.IndexSampler(len(EXAMPLES), shuffle=True, seed=0, num_epochs=1)
    return grain.DataLoader(data_source=EXAMPLES, sampler=sampler, operations=[grain.transforms.Batch(5)])


def make_pytorch_loader():
    generator = torch.Generator().manual_seed(0)
    return torch.utils.data.DataLoader(torch.from_numpy(EXAMPLES), batch_size=5, shuffle=True, generator=generator)


def collect_batches(loader, count):
    results = []
    while len(results) < count:
        for batch in loader:
            results.append(np.asarray(batch))
            if len(results) == count:
                break
    return results


@pytest.mark.parametrize("make", [make_grain_dataset, make_grain_iterator, make_grain_loader, make_pytorch_loader])
def test_a_loader_s_batches_are_trained_on_in_order_and_a_run_resumes_exactly(make, tmp_path):
    expected = make_bernoulli_trainer()
    expected.fit(collect_batches(make(), 12), steps=12)
    make_bernoulli_trainer(directory=tmp_path).fit(make(), steps=7)  # into the second epoch
    resumed = make_bernoulli_trainer(directory=tmp_path)
    resumed.fit(make(), steps=12)
    assert (get_weights(resumed), resumed.history) == (get_weights(expected), expected.history)


def test_grain_can_seek_to_a_step(tmp_path):
    batches = grain.MapDataset.source(EXAMPLES).shuffle(seed=0).repeat().batch(5)
    expected = make_bernoulli_trainer()
    expected.fit(collect_batches(batches, 9), steps=9)
    for steps in (4, 9):
        resumed = make_bernoulli_trainer(directory=tmp_path)
        resumed.fit(lambda step: batches[step:], steps=steps)
    assert get_weights(resumed) == get_weights(expected)
