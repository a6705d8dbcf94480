"""The command line: its arguments, and how errors end it."""

import argparse
import contextlib
import io
import json
import os
import sys
import threading
from collections.abc import Callable, Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

from gradice.cli.compare import run_compare
from gradice.cli.compilation_cache import enable_compilation_cache
from gradice.cli.demo import run_demo
from gradice.cli.rewards import DEFAULT_TIMEOUT_SECONDS, RewardError
from gradice.cli.settings import METHODS, SCHEDULES, TuningSettings
from gradice.cli.targets import TargetError
from gradice.cli.tune import run_tune
from gradice.cli.vae import ESTIMATORS
from gradice.core.errors import GradiceError

_MAX_INT32 = 2**31 - 1  # steps and seeds are int32 in compiled code


def main(argv: Sequence[str] | None = None) -> int:
    """Runs the command, and returns its exit status."""
    arguments = vars(_build_parser().parse_args(argv))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a table may have characters that the encoding lacks
    if argv is None:  # a program that calls `main` keeps its own JAX settings
        enable_compilation_cache()
    try:
        arguments.pop("command")(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `head`. Python would flush again at exit, so that must go somewhere.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except GradiceError as error:
        if arguments.get("target") and not isinstance(error, TargetError):
            raise  # the traceback shows the line of the user's own program
        print(f"gradice: {error}", *getattr(error, "__notes__", ()), file=sys.stderr)
        if argv is None and isinstance(error, RewardError):
            _exit_if_threads_remain(1)
        return 1
    except KeyboardInterrupt as interrupt:
        print("gradice: Interrupted.", *getattr(interrupt, "__notes__", ()), file=sys.stderr)
        if argv is None:
            _exit_if_threads_remain(130)
        return 130
    return 0


def _exit_if_threads_remain(exit_status: int) -> None:
    """Python would wait for the threads that an interrupted reward has left running."""
    if any(not thread.daemon and thread is not threading.current_thread() for thread in threading.enumerate()):
        with contextlib.suppress(OSError):
            sys.stdout.flush()
        os._exit(exit_status)


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradice", description="Gradients where backpropagation stops.")
    parser.add_argument("--version", action="version", version=f"gradice {_get_version()}")
    commands = parser.add_subparsers(required=True, title="commands", metavar="{demo,compare,tune}")

    def add_command(name: str, function: Callable[..., None], summary: str) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary)
        command.set_defaults(command=function)
        command.add_argument(
            "--seed", type=_make_integer_parser(0), default=0, help="the random seed (default: %(default)s)"
        )
        return command

    images = "images as .npy, .npz or IDX, gzipped or not (default: 8x8 UCI digits)"
    command = add_command("demo", run_demo, "Train a VAE with binary latents on handwritten digits.")
    command.add_argument("--data", action=_StoreOnce, metavar="FILE", help=images)
    command.add_argument(
        "--estimator",
        type=_parse_estimator,
        choices=list(ESTIMATORS),
        default=next(iter(ESTIMATORS)),
        help="the gradient estimator for the latents (default: %(default)s)",
    )
    command.add_argument(
        "--steps", type=_make_integer_parser(1), default=4000, help="the step to reach (default: %(default)s)"
    )
    command.add_argument(
        "--out",
        type=_parse_directory,
        metavar="DIRECTORY",
        help="where to save the run and resume it (default: gradice-demo)",
    )

    command = add_command("compare", run_compare, "Print the bias, variance and cost of each estimator.")
    command.add_argument("--data", action=_StoreOnce, metavar="FILE", help=images)
    command.add_argument(
        "target",
        nargs="?",
        metavar="MODULE:FUNCTION",
        help="a function that returns a program and its arguments (default: the demo's VAE)",
    )
    command.add_argument(
        "--steps", type=_make_integer_parser(0, 10**8), help="steps to train the VAE first (default: 500)"
    )
    command.add_argument("--draws", type=_make_integer_parser(2, 10**8), help="gradients to draw for each estimator")

    _add_tune_options(add_command("tune", run_tune, "Tune a pretrained language model on rewards written in Python."))
    return parser


def _add_tune_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--model", required=True, metavar="NAME", help="a name on the Hugging Face Hub, or a directory")
    add(
        "--prompts",
        action=_StoreOnce,
        required=True,
        metavar="FILE",
        help="a .jsonl, .json, .csv or .parquet file, with text or chat messages in each row",
    )
    add("--prompt-column", default="prompt", metavar="NAME", help="the column of the prompts (default: %(default)s)")
    add("--chat-template-kwargs", type=_parse_json_object, metavar="JSON", help="variables for the chat template")
    add(
        "--reward",
        action="append",
        required=True,
        metavar="FILE.py:FUNCTION",
        help="f(prompts, completions, **columns) -> floats, or a list of such functions; repeat it for a sum",
    )
    add(
        "--reward-weights",
        action="extend",
        nargs="+",
        type=_make_float_parser(-1e6, 1e6),
        metavar="N",
        help="a weight for each reward function, in order (default: 1 for each)",
    )
    add(
        "--reward-timeout",
        type=_make_float_parser(0, 1e6),
        default=DEFAULT_TIMEOUT_SECONDS,
        metavar="SECONDS",
        help="the limit for one call of a reward function, or 0 for none (default: %(default)g)",
    )
    add(
        "--out",
        required=True,
        type=_parse_directory,
        metavar="DIRECTORY",
        help="where to save the model, and resume the run",
    )
    add(
        "--held-out",
        action=_StoreOnce,
        metavar="FILE",
        help="prompts to score before and after (default: a tenth of --prompts)",
    )
    add(
        "--steps",
        type=_make_integer_parser(1),
        default=TuningSettings.steps,
        metavar="N",
        help="the step to reach (default: %(default)s)",
    )
    add("--method", choices=list(METHODS), default=TuningSettings.method, help="(default: %(default)s)")
    add(
        "--updates",
        type=_make_integer_parser(1, 1000),
        metavar="N",
        help="updates from each step's completions (default: 4 for ppo, else 1)",
    )
    for name, parse, description in [
        ("batch_size", _make_integer_parser(1, 2**16), "prompts in each batch"),
        ("gradient_accumulation_steps", _make_integer_parser(1, 2**16), "batches in each step"),
        ("samples", _make_integer_parser(2, 2**16), "completions of each prompt"),
        ("max_tokens", _make_integer_parser(1, 2**20), "the maximum length of a completion"),
        ("temperature", _make_float_parser(1e-6, 1000), "the sampling temperature in training"),
        ("kl", _make_float_parser(0, 1e6), "the weight of the divergence from the untuned model"),
        ("learning_rate", _make_float_parser(1e-30, 1000), "the peak learning rate of Adam"),
        ("warmup_steps", _make_integer_parser(0), "steps over which the learning rate rises from 0"),
        ("rank", _make_integer_parser(0, 2**13), "the rank of the adapters, or 0 to train all weights"),
    ]:
        flag, default = "--" + name.replace("_", "-"), getattr(TuningSettings, name)
        add(flag, type=parse, default=default, metavar="N", help=f"{description} (default: %(default)s)")
    add(
        "--schedule",
        choices=list(SCHEDULES),
        default=TuningSettings.schedule,
        help="the learning rate after the warm-up; a decay reaches 0 at --steps (default: %(default)s)",
    )
    add("--mask-truncated", action="store_true", help="take no gradient from completions that reach --max-tokens")
    add("--eval-every", type=_make_integer_parser(1), metavar="N", help="log the held-out reward every N steps")
    add("--tensorboard", action="store_true", help="also log to OUT/run/tensorboard")
    add("--no-merge", dest="merge", action="store_false", help="write only the adapter, and not the merged model")
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="the dtype of the matrix products (default: bfloat16 on an accelerator, float32 on a CPU)",
    )
    add("--recompute", action="store_true", help="compute each layer again in the backward pass, to save memory")
    add("--shard", action="store_true", help="split the weights, the optimiser and each batch over all the devices")


def _get_version() -> str:
    try:
        return metadata.version("gradice")
    except metadata.PackageNotFoundError:
        return "(not installed)"


class _StoreOnce(argparse.Action):
    """Rejects a second input file, where argparse would silently drop the first."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if getattr(namespace, self.dest) not in (None, values):
            raise argparse.ArgumentError(self, "it takes one file, and was given two. Join them into one")
        setattr(namespace, self.dest, values)


def _make_integer_parser(minimum: int, maximum: int = _MAX_INT32) -> Callable[[str], int]:
    def parse_integer(text: str) -> int:
        with contextlib.suppress(ValueError):
            if minimum <= int(text) <= maximum:
                return int(text)
        raise argparse.ArgumentTypeError(f"{text[:40]!r} is not an integer from {minimum} to the limit of {maximum:,}")

    return parse_integer


def _make_float_parser(minimum: float, maximum: float) -> Callable[[str], float]:
    def parse_float(text: str) -> float:
        with contextlib.suppress(ValueError):
            if minimum <= float(text) <= maximum:
                return float(text)
        raise argparse.ArgumentTypeError(
            f"{text[:40]!r} is not a number from {minimum:g} to the limit of {maximum:,.0f}"
        )

    return parse_float


def _parse_json_object(text: str) -> dict[str, Any]:
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(value := json.loads(text), dict):
            return value
    raise argparse.ArgumentTypeError(f"""{text[:40]!r} is not a JSON object, such as '{{"enable_thinking": false}}'""")


def _parse_directory(text: str) -> Path:
    if not text:
        raise argparse.ArgumentTypeError("it is empty; for the current directory, write .")
    return Path(text)


def _parse_estimator(text: str) -> str:
    """Also accepts the name of the class, such as GumbelSoftmax."""
    normalized = text.lower().replace("-", "").replace("_", "")
    return next((name for name in ESTIMATORS if name.replace("-", "") == normalized), text)
