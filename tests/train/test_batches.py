import itertools

import numpy as np
import pytest

import gradice as gd
from gradice.train.data import batches
from gradice.train.data.batches import Position, as_source
from tests.train.models import ROWS, make_sum_trainer


def read_batches(length, batch_size, steps, position=None, seed=0):
    source = as_source(np.arange(length), batch_size, seed, "data")
    blocks = source.iterate_blocks(source.adapt_position(position or Position()), steps)
    return [batch.tolist() for block in blocks for batch in block.indices]


@pytest.mark.parametrize(("batch_size", "sizes"), [(5, [5, 5]), (4, [4, 4, 2]), (99, [10])])
def test_each_epoch_visits_each_row_once_in_a_new_order(batch_size, sizes):
    results = read_batches(10, batch_size, 3 * len(sizes))
    assert list(map(len, results)) == 3 * sizes
    epochs = np.concatenate(results).reshape(3, 10)
    np.testing.assert_array_equal(np.sort(epochs), [range(10)] * 3)
    assert len(set(map(tuple, epochs))) == 3
    assert results != read_batches(10, batch_size, 3 * len(sizes), seed=1)


@pytest.mark.parametrize("batch_size", [2, 3])
def test_the_order_depends_on_neither_the_start_nor_the_blocks(batch_size, monkeypatch):
    whole = read_batches(10, batch_size, 20)
    monkeypatch.setattr(batches, "BLOCK_STEPS", 3)
    for step in range(20):
        assert read_batches(10, batch_size, 20, Position(step, sum(map(len, whole[:step])), 10)) == whole[step:]


def test_a_new_batch_size_continues_from_the_same_row():
    order = read_batches(10, 10, 1)[0]
    assert read_batches(10, 5, 3, Position(1, 4, 10)) == [order[4:9], order[9:]]


class Loader:
    """Shuffles with its own generator, as a PyTorch loader does."""

    def __init__(self):
        self.random = np.random.default_rng(0)

    def __iter__(self):
        return iter(self.random.permutation(ROWS).reshape(5, 2))


def test_iterables_resume_where_they_were(tmp_path):
    trainer = make_sum_trainer()
    expected = trainer.fit(Loader(), steps=12)
    stream = np.concatenate([list(loader) for loader in [Loader()] * 3])
    np.testing.assert_array_equal(expected["first"], stream[:12, 0])

    make_sum_trainer(directory=tmp_path).fit(Loader(), steps=7)
    resumed = make_sum_trainer(directory=tmp_path)
    assert resumed.fit(Loader(), steps=9)["first"][-1] == stream[8, 0]
    assert resumed.fit(lambda step: stream[step:], steps=12) == expected


def test_an_iterator_continues_in_the_next_fit_and_reports_when_it_ends():
    trainer, stream = make_sum_trainer(), iter(ROWS[:, None])
    trainer.fit(stream, steps=3)
    with pytest.raises(gd.GradiceError, match="ran out at step 10 of 11"):
        trainer.fit(stream, steps=11)
    np.testing.assert_array_equal(trainer.history["first"], ROWS)


def test_a_generator_sees_the_current_weights_and_its_error_loses_no_step(tmp_path):
    trainer = make_sum_trainer(directory=tmp_path)

    def on_policy():
        for _ in range(3):
            yield np.array([trainer.model["total"].value + 1])
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="disk"):
        trainer.fit(on_policy(), steps=9)
    assert make_sum_trainer(directory=tmp_path).fit(itertools.repeat(ROWS), steps=3)["first"].tolist() == [1, 2, 3.5]


def test_a_strided_array_is_read_rightly():
    history = make_sum_trainer().fit(ROWS[::-2], steps=5, batch_size=1)
    assert sorted(history["first"]) == [1, 3, 5, 7, 9]


@pytest.mark.parametrize(
    ("data", "batch_size", "message"),
    [
        (ROWS, None, "need a batch_size"),
        (ROWS, 0, "batch_size must"),
        (ROWS[:0], 2, "no examples"),
        ({}, 2, "no examples"),
        ([], 2, "no examples"),
        ((ROWS, ROWS[:3]), 2, "lengths differ"),
        ({"x": ROWS, "name": np.array(["a"] * 10)}, 2, r"data\['name'\]"),
        (([1.0, 2.0], [3.0, 4.0]), 2, "np.array"),
        ([ROWS, ROWS], 2, "as a tuple"),
        ("images.npy", 2, "pytree of arrays or an iterable"),
    ],
)
def test_bad_data(data, batch_size, message):
    with pytest.raises(gd.GradiceError, match=message):
        make_sum_trainer().fit(data, steps=1, batch_size=batch_size)
