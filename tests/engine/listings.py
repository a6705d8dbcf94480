"""The IR between passes, as text."""

from unittest import mock

import jax

import gradice as gd
from gradice.engine.ir import verifier
from tests.helpers import KEY, trace_loss


def collect_programs(program, *args, replay=False):
    """The IR after each pass, by the pass's name."""
    result, record = {}, replay and jax.eval_shape(gd.record(program), *args, key=KEY)
    with mock.patch.object(verifier, "verify_pass", result.setdefault):
        jax.eval_shape(gd.replay(program), *args, record=record) if replay else trace_loss(program, *args)
    return result


def show(program, *args, after, before=True):
    """Prints the IR after a pass, and by default before it too. Docstrings call this."""
    programs = collect_programs(program, *args, replay=after == "Replay.rewrite")
    names = list(programs)
    for title, name in ("before", names[names.index(after) - 1]), ("after", after):
        if title == "after" or (before and after != "lower"):
            print(f"{title}:", *format(programs[name], "brief").splitlines(), sep="\n  ")


def explain_program(program, *args, **options):
    return gd.trace(program)(*args).explain(**options)
