"""Lowers `gd.cond` and `gd.switch`. All branches are laid out in a row, each under its own predicate.

>>> def program(x):
...     gd.cond(x > 0, lambda: gd.cost("root", jnp.sqrt(x)), lambda: None)
>>> show(program, 1.0, after="lower")
after:
  %0: bool[] = gt in0 0.0
  %1: bool[] = convert_element_type %0
  %2: i32[] = convert_element_type %1
  %3: bool[] = <branch 1> %2
  %4: f32[] = sqrt in0  when %3
  %5: f32[] = alias %4
  cost 'root': value %5 where %3
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax

from gradice.engine.build.builder import Builder
from gradice.engine.ir.axes import Slot
from gradice.language.control.branches import Switch


def lower_switch(builder: Builder, marker: Switch, inputs: list[Slot]) -> list[Slot]:
    constants = iter(inputs[1:])
    branches = [
        functools.partial(builder.inline, body, [next(constants) for _ in body.constvars]) for body in marker.bodies
    ]
    return lower_branches(builder, inputs[0], branches)


def lower_branches(builder: Builder, index: Slot, branches: Sequence[Callable[[], list[Slot]]]) -> list[Slot]:
    """The outputs of the branch that `index` selects. Each of `branches` emits one, and returns its outputs."""
    results, enclosing = [], builder.when
    for position, emit_branch in builder.iter_branches(enumerate(branches)):
        with builder.use_predicate(None), builder.use_label(f"branch {position}"):
            taken = builder.call(functools.partial(_is_taken, position), index, enclosing)
        with builder.enter_branch(taken):
            results.append(emit_branch())
    return [
        cases[0] if len(set(cases)) == 1 else builder.call(jax.lax.select_n, index, *cases)
        for cases in zip(*results, strict=True)
    ]


def _is_taken(position: int, index: jax.Array, enclosing: Any) -> jax.Array:
    return index == position if enclosing is None else (index == position) & enclosing
