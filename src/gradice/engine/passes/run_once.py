"""Rejects a program whose stateful black boxes could not run exactly once for each step. It changes no step."""

import math

from gradice.core.errors import EstimatorError, PlateError
from gradice.core.tracing.jaxprs import annotate_error
from gradice.core.tracing.location import in_program
from gradice.engine.ir.axes import sort_axes
from gradice.engine.ir.program import Program, Site
from gradice.engine.ir.stateful import StatefulCall, find_stateful_calls
from gradice.engine.passes.analysis import Analysis


def check_run_once(analysis: Analysis) -> None:
    program = analysis.program
    calls = find_stateful_calls(program.steps)
    if not calls:
        return
    if in_program():
        reject_stateful(
            program,
            "this program is run inside another one, which could not follow the state from call to call",
            "Call the function that holds it directly, so that it is a part of the outer program.",
        )
    for site in program.sites:
        if site.offset is not None and site.needs_costs:
            reject_second_run(program, site)
    for call in calls:
        with annotate_error(call.origin):
            _check_axes(call, analysis)


def reject_second_run(program: Program, site: Site) -> None:
    """For a site whose estimator runs the program again, an error if the program has a stateful black box."""
    kind = type(site.estimator).__name__
    reject_stateful(program, f"{kind}, at site {site.name!r}, runs the program twice", "Use Score(k=1) there.")


def reject_stateful(program: Program, reason: str, fix: str) -> None:
    """Raises an error that gives `reason` and `fix`, if the program has a stateful black box."""
    for call in find_stateful_calls(program.steps):
        with annotate_error(call.origin):
            raise EstimatorError(f"{call.host.name} is stateful, so it must run exactly once, but {reason}. {fix}")


def _check_axes(call: StatefulCall, analysis: Analysis) -> None:
    name = call.host.name
    for axis in sort_axes(analysis.get_step_axes(call) - call.rows):
        if axis.kind == "sample":
            raise PlateError(
                f"{name} is stateful, so it can follow only one sample for each row, but it lies on the sample plate "
                f"{axis!r}. Give each site that reaches it an estimator with one sample, such as gd.Score(k=1) or "
                "gd.PPO(k=1), and use more rows for more samples."
            )
    for axis in sort_axes(analysis.of(call.inputs[1:]).axes - call.rows):
        if axis.kind == "data":
            raise PlateError(
                f"{name} is stateful, and what it is given varies over the plate {axis.name!r}, which is closed. "
                "Call it inside that plate, or give it gd.gather of the value."
            )
    if len(call.inputs) > 1 + call.host.arguments.arity:  # it lies in a branch
        for axis in sort_axes(analysis[call.inputs[1]].axes & call.rows):
            if axis.size > 1:
                raise PlateError(
                    f"{name} is stateful, so it runs for all rows at once, but it is in a branch or loop that only "
                    f"some rows of {axis.name!r} enter. Call it in every step of a gd.scan, and switch the costs of "
                    "finished rows off with weight=."
                )
    call.host.check_rows(math.prod(axis.size for axis in call.rows))
