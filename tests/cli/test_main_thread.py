import contextlib
import json
import os
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pytest

from gradice.cli.main_thread import Interrupted, MainThreadExecutor
from tests.lm import tiny

BLOCKING_REWARDS = """
import asyncio, itertools, time
import jax.numpy as jnp

calls = itertools.count()

def block():
    print("blocked", flush=True)
    time.sleep(1000)

def sleeps(completions):
    if next(calls) == 3:  # after the held-out prompts and two steps
        block()
    return jnp.sin(jnp.arange(len(completions)))

async def awaits(completions):
    if next(calls) == 3:
        await asyncio.to_thread(block)
    return [0.0] * len(completions)
"""


def test_calls_run_on_the_main_thread_and_their_errors_reach_the_worker():
    executor, threads = MainThreadExecutor(), []

    def work():
        threads.extend([threading.current_thread(), executor.call(threading.current_thread)])
        executor.call(lambda: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        executor.run_worker(work, lambda: None)
    assert [thread is threading.main_thread() for thread in threads] == [False, True]


@pytest.mark.parametrize("swallows_interrupt", [False, True])
def test_ctrl_c_interrupts_a_call_and_waits_for_the_worker(swallows_interrupt, monkeypatch):
    monkeypatch.setattr("gradice.cli.main_thread._REPEAT_SIGNAL_SECONDS", 0.01)
    executor, events = MainThreadExecutor(), []

    def block():
        with contextlib.suppress(*[KeyboardInterrupt] * swallows_interrupt):
            signal.raise_signal(signal.SIGINT)
        time.sleep(1000)

    def work():
        executor.call(lambda: signal.signal(signal.SIGINT, signal.SIG_IGN))  # which must not outlast the call
        with pytest.raises(Interrupted):
            executor.call(block)
        events.append("saved")

    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            executor.run_worker(work, lambda: None)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert events == ["saved"]


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals")
@pytest.mark.parametrize(
    ("function", "signal_name", "exit_status"),
    [("sleeps", "SIGINT", 130), ("sleeps", "SIGTERM", -signal.SIGTERM), ("awaits", "SIGINT", 130)],
)
def test_a_signal_during_a_blocked_reward_saves_the_last_step(function, signal_name, exit_status, tmp_path):
    tiny.write(tmp_path / "model")
    (tmp_path / "rewards.py").write_text(BLOCKING_REWARDS)
    (tmp_path / "prompts.jsonl").write_text("".join(json.dumps({"prompt": word}) + "\n" for word in ("red", "cat")))
    arguments = f"--model model --prompts prompts.jsonl --reward rewards.py:{function} --out out --max-tokens 2 --kl 0"
    # A background job inherits an ignored SIGINT.
    script = "import runpy, signal; signal.signal(2, signal.default_int_handler); runpy.run_module('gradice')"
    command = [sys.executable, "-c", script, "tune", *arguments.split()]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert "blocked\n" in process.stdout
            time.sleep(1)  # Python misses a signal that arrives just as `time.sleep` is entering its system call
            process.send_signal(signal.Signals[signal_name])
            assert process.wait(timeout=120) == exit_status
        finally:
            process.kill()
        assert "Traceback" not in process.stderr.read()
    assert Path(tmp_path, "out/run/checkpoint-000000002.safetensors").exists()
