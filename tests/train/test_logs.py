import io
import json
import struct
import sys

import matplotlib
import numpy as np
import pytest
from tensorboardX.proto.event_pb2 import Event

import gradice as gd
from gradice.train.metrics import logs
from gradice.train.metrics.records import Recorder, Records
from tests.train.models import ROWS, make_sum_trainer

matplotlib.use("agg")

NAMES = ["../../up", 'a "b"\n[/bold] {0}', r"_$\nothing$", "λ\x1b[2J"]


class Terminal(io.StringIO):
    def isatty(self):
        return True


def read_lines(run_directory):
    return [
        json.loads(line, parse_constant=pytest.fail) for line in (run_directory / "log.jsonl").read_text().splitlines()
    ]


def test_the_log_has_each_step_once_even_after_a_kill(tmp_path, capfd):
    options = {"validation": [np.float32([np.inf])], "validate_every": 2}
    make_sum_trainer(directory=tmp_path).fit([ROWS], steps=2, **options)
    with (tmp_path / "log.jsonl").open("a") as log:
        log.write('{"step": 2, "loss": 1}\n{"ste')
    make_sum_trainer(directory=tmp_path).fit([ROWS], steps=3, **options)
    assert read_lines(tmp_path) == [
        {"step": 0, "loss": 4.5, "first": 0, "rows": 10},
        {"step": 1, "loss": 6.75, "first": 0, "rows": 10},
        {"step": 2, "validation/loss": None},
        {"step": 2, "loss": 7.875, "first": 0, "rows": 10},
        {"step": 3, "validation/loss": None},
    ]
    assert capfd.readouterr() == ("", "")


def read_events(run_directory):
    for path in run_directory.iterdir():
        stream = io.BytesIO(path.read_bytes())
        while header := stream.read(12):
            yield Event.FromString(stream.read(struct.unpack("<QI", header)[0] + 4)[:-4])


def test_tensorboard(tmp_path):
    make_sum_trainer(directory=tmp_path, tensorboard=True).fit([ROWS], steps=2, validation=ROWS[:1], validate_every=2)
    results = {(e.step, v.tag, v.simple_value) for e in read_events(tmp_path / "tensorboard") for v in e.summary.value}
    assert results >= {(0, "loss", 4.5), (1, "loss", 6.75), (2, "validation/loss", 2)}


@pytest.mark.parametrize(("first", "shown"), [(1, r'a "b"\n[/bold] {0}'), (3, r"λ\x1b[2J")])
def test_names_stay_text(tmp_path, monkeypatch, first, shown):
    names, run_directory = NAMES[first:] + NAMES[:first], tmp_path / "a" / "b"
    monkeypatch.setattr("sys.stderr", terminal := Terminal())

    def make():
        return gd.Trainer.from_step(
            lambda *_: dict.fromkeys(names, 1), gd.StateVar(0), directory=run_directory, tensorboard=True
        )

    make().fit(steps=2)
    assert "2/2" in terminal.getvalue()
    assert shown in terminal.getvalue()
    assert list(make().fit(steps=2)) == list(read_lines(run_directory)[0])[1:] == names
    assert {path.parent for path in tmp_path.rglob("*") if path.is_file()} == {
        run_directory,
        run_directory / "tensorboard",
    }


def test_the_history_plots_each_name_with_its_validation():
    recorder = Recorder()
    recorder.append(Records(("loss", NAMES[2]), np.arange(1000), np.ones((1000, 2))))
    recorder.append(Records(("validation/loss",), np.array([1000]), np.ones((1, 1))))
    figure = gd.History(recorder.tables).plot(points=10)
    figure.savefig(io.BytesIO())
    legends = [[text.get_text() for text in axes.get_legend().get_texts()] for axes in figure.axes]
    assert legends == [["loss", "validation/loss"], [NAMES[2]]]
    np.testing.assert_allclose(figure.axes[0].lines[0].get_xdata(), np.arange(49.5, 1000, 100))
    matplotlib.pyplot.close(figure)


def test_the_history_follows_a_program_that_changes_its_metrics():
    recorder = Recorder()
    for step, names in enumerate([("loss",), ("loss", "extra"), ("loss",)]):
        recorder.append(Records(names, np.array([step]), np.full((1, len(names)), 10.0 * step)))
    history = gd.History(recorder.tables)
    assert (history["loss"].tolist(), history.steps("extra").tolist()) == ([0, 10, 20], [1])
    with pytest.raises(ValueError, match="read-only"):
        history["extra"][0] = 1
    with pytest.raises(KeyError, match="'loss', 'extra'"):
        history["los"]


def test_a_short_fit_formats_no_more_lines_when_the_log_is_long(tmp_path, monkeypatch):
    formatted, format_lines = [], logs._format_lines
    monkeypatch.setattr(
        logs, "_format_lines", lambda records: formatted.append(len(records.steps)) or format_lines(records)
    )
    trainer = make_sum_trainer(directory=tmp_path)
    trainer.fit(ROWS, steps=500, batch_size=2)
    for resumed in (trainer, make_sum_trainer(directory=tmp_path)):
        formatted.clear()
        resumed.fit(ROWS, steps=trainer.step + 2, batch_size=2)
        assert sum(formatted) == 3  # the new lines, and the last old one to compare
    assert [line["step"] for line in read_lines(tmp_path)] == list(range(504))


@pytest.mark.parametrize("spoil", [lambda text: text[:20], lambda text: text.replace("4.5", "4.50"), lambda _: ""])
def test_a_log_that_does_not_fit_the_history_is_rebuilt(tmp_path, spoil):
    trainer, log = make_sum_trainer(directory=tmp_path), tmp_path / "log.jsonl"
    trainer.fit([ROWS], steps=3)
    whole = log.read_text()
    log.write_text(spoil(whole))
    trainer.fit([ROWS], steps=3)
    assert log.read_text() == whole


@pytest.mark.skipif(sys.platform == "win32", reason="needs resource limits")
def test_a_log_at_the_file_size_limit_is_our_error_and_no_step_is_lost(tmp_path):
    import resource

    trainer, limits = make_sum_trainer(directory=tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    trainer.fit([ROWS], steps=1)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, limits[1]))
    try:
        for _ in range(2):  # when a line is added, and when the file is rebuilt
            with pytest.raises(gd.CheckpointError, match=r"Could not write the log .* too large"):
                trainer.fit([ROWS], steps=300)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    resumed = make_sum_trainer(directory=tmp_path)
    assert resumed.fit([ROWS], steps=0) == trainer.history
    assert [line["step"] for line in read_lines(tmp_path)] == list(range(trainer.step))
    assert 100 < trainer.step < 300
