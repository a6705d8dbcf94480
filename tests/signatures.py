"""Compares two signatures, each written as text such as `(x, k=4, *, key=None)`."""

import ast
import inspect
from inspect import Parameter

POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
NAMED = (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY)


def signature(function):
    """The signature as text, without annotations. A default that is no literal is given by its name or its type's."""

    def plain(parameter):
        default = parameter.default
        if default is not parameter.empty and (callable(default) or "<" in repr(default)):
            default = getattr(default, "__name__", type(default).__name__)
        return parameter.replace(annotation=parameter.empty, default=default)

    return str(inspect.Signature([plain(p) for p in inspect.signature(function).parameters.values()]))


def parse(text):
    """The parameters, with each default as its source text."""
    tree = ast.parse(f"def f{text}: pass")
    arguments = tree.body[0].args
    for defaults in (arguments.defaults, arguments.kw_defaults):
        defaults[:] = [default and ast.Constant(ast.unparse(default)) for default in defaults]
    exec(compile(ast.fix_missing_locations(tree), "<signature>", "exec"), namespace := {})
    return list(inspect.signature(namespace["f"]).parameters.values())


def breaks(old, new):
    """Why a call that fits `old` may fail or change its meaning with `new`. It is empty if no such call can.

    The signature of a class or of a plain attribute is "", and that of a name that does not exist is `None`.
    """
    if new is None:
        return ["it was removed"]
    if not old or not new:
        return [] if old == new else ["it is a function in only one of the two"]
    before, after = parse(old), parse(new)
    by_position = [p for p in after if p.kind in POSITIONAL]
    by_name = {p.name: p for p in after if p.kind in NAMED}
    reasons, stored = [], set()
    for index, parameter in enumerate(before):
        name, kind = parameter.name, parameter.kind
        if kind == Parameter.POSITIONAL_ONLY:
            match = by_position[index] if index < len(by_position) else None
        else:
            match = by_name.get(name) if kind in NAMED else next((p for p in after if p.kind == kind), None)
        if match is None:
            reasons.append(f"{name} was removed")
            continue
        stored.add(match.name)
        if kind in POSITIONAL and by_position[index : index + 1] != [match]:
            reasons.append(f"{name} was moved")
        if kind == Parameter.VAR_POSITIONAL and len(by_position) > index:
            reasons.append(f"{by_position[index].name} takes an argument of *{name}")
        if parameter.default not in (Parameter.empty, match.default):
            reasons.append(f"the default of {name} was changed")
    required = [p.name for p in after if p.default is Parameter.empty and p.kind in POSITIONAL + NAMED]
    return reasons + [f"{name} is new and has no default" for name in required if name not in stored]
