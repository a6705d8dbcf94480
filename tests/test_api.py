"""api.txt is a promise: every call that fits one of its lines keeps working.

The API may gain names, and optional arguments that are last or keyword-only. To add those to the promise, run
`python -m tests.test_api`, which rejects to drop or weaken a line.
"""

import inspect
import operator
import pickle
import re
import subprocess
import sys
import typing
from collections import Counter
from pathlib import Path

import pytest

import gradice as gd
from tests.signatures import breaks, signature

PINNED = Path(__file__).with_name("api.txt")
MODULES = {"": gd, "nn.": gd.nn, "extend.": gd.extend, "lm.": gd.lm}
PUBLIC = {
    prefix + name: getattr(module, name)
    for prefix, module in MODULES.items()
    for name in module.__all__
    if not inspect.ismodule(getattr(module, name))
}

# Users receive these and never build them, so their constructors are private.
RESULTS = {gd.Aux, gd.Best, gd.CheckResult, gd.Comparison, gd.ComparisonRow, gd.Graph, gd.GraphNode, gd.History}
RESULTS |= {gd.lm.LoRA, gd.lm.Transformer}
RESULTS |= {gd.Posterior, gd.LoadReport, gd.Plate, gd.Plated, gd.UnrollCarry, gd.Generation, gd.Record, gd.Transition}


def members(cls):
    """The public attributes that gradice's own classes give `cls`, but for those pinned under a public base."""
    if cls not in RESULTS and not issubclass(cls, Exception):
        yield "__init__"
    for base in cls.__mro__:
        if base.__module__.startswith("gradice") and (base is cls or base not in PUBLIC.values()):
            names = [*vars(base), *getattr(base, "__dataclass_fields__", ())]
            yield from (name for name in names if not name.startswith("_") or name == "__call__")


def public_paths():
    seen = set()  # gradice.extend repeats some of gradice's names
    for name, value in PUBLIC.items():
        yield name
        if inspect.isclass(value) and value not in seen:
            seen.add(value)
            yield from (f"{name}.{member}" for member in members(value))
        elif isinstance(value, gd.Term):  # an objective passes its inputs by name
            yield f"{name}.function"


def current(path):
    """The signature of what is now at `path`, inherited or not: "" if it is no function, and `None` if it is gone."""
    owner, _, member = path.rpartition(".")
    if path in PUBLIC:
        value = PUBLIC[path]
    elif owner not in PUBLIC:
        return None
    elif member in getattr(PUBLIC[owner], "__dataclass_fields__", ()):
        return ""
    else:
        try:
            value = inspect.getattr_static(PUBLIC[owner], member)
        except AttributeError:
            return None
    if value is object.__init__:
        return "(self)"
    value = getattr(value, "__func__", value)
    return signature(value) if inspect.isfunction(value) else ""


def read(file):
    lines = (line.partition("(") for line in file.read_text().splitlines())
    return {path: bracket + rest for path, bracket, rest in lines}


def broken_promises(pinned):
    return [f"{path}: {reason}" for path, old in pinned.items() for reason in breaks(old, current(path))]


def extend_promise(file):
    pinned = read(file)
    if broken := broken_promises(pinned):
        sys.exit("\n".join([f"{file.name} was not changed, because the API breaks it:", *broken]))
    file.write_text("".join(f"{path}{current(path)}\n" for path in sorted({*pinned, *public_paths()})))


def test_every_promise_is_kept():
    assert broken_promises(read(PINNED)) == []


@pytest.mark.parametrize(
    "old, new",
    [
        ("(a, b=1)", "(a, b=1)"),
        ("(a, b=1)", "(a, b=1, c=2)"),
        ("(a, *, b=1)", "(a, *, c=2, b=1)"),
        ("(a, *, b=1)", "(a, b=1, *args, **kwargs)"),
        ("(a, *, b)", "(a=0, *, b=1)"),
        ("(a, /, *args)", "(x, *rest, b=1)"),
        ("", ""),
    ],
)
def test_an_addition_breaks_nothing(old, new):
    assert breaks(old, new) == []


@pytest.mark.parametrize(
    "old, new, reason",
    [
        ("(a)", None, "it was removed"),
        ("", None, "it was removed"),
        ("", "(self)", "it is a function in only one of the two"),
        ("(self)", "", "it is a function in only one of the two"),
        ("(a, b=1)", "(a)", "b was removed"),
        ("(a, *, b=1)", "(a, **kwargs)", "b was removed"),
        ("(a, b=1)", "(a, c=1)", "b was removed"),
        ("(a)", "(a, /)", "a was removed"),
        ("(a, /)", "(*, a)", "a was removed"),
        ("(*args)", "()", "args was removed"),
        ("(**kwargs)", "(*args)", "kwargs was removed"),
        ("(a, b)", "(b, a)", "a was moved"),
        ("(a, b=1)", "(a, c=2, b=1)", "b was moved"),
        ("(a, b=1)", "(a, *, b=1)", "b was moved"),
        ("(a, *args)", "(a, b=1, *args)", "b takes an argument of *args"),
        ("(a=1)", "(a=1.0)", "the default of a was changed"),
        ("(*, a=None)", "(*, a='None')", "the default of a was changed"),
        ("(a=1)", "(a)", "the default of a was changed"),
        ("(a)", "(a, b)", "b is new and has no default"),
        ("(a=1)", "(a=1, *, b)", "b is new and has no default"),
    ],
)
def test_a_change_that_could_break_a_call_is_found(old, new, reason):
    assert reason in breaks(old, new)


def test_the_promise_is_extended_and_never_weakened(tmp_path):
    file = tmp_path / "api.txt"
    file.write_text("StateVar.assign(self, value)\nsample(name, distribution)\n")
    extend_promise(file)
    pinned = read(file)
    assert pinned["sample"].startswith("(name, distribution, estimator=None")
    assert pinned["StateVar.__init__"].startswith("(self, value, *, reduce=")
    assert {"StateVar.assign", "extend.Baseline", "ARM.__init__"} <= set(pinned)

    file.write_text(before := "Score.gone\nsample(distribution, name)\n")
    with pytest.raises(SystemExit, match=r"Score\.gone: it was removed\nsample: distribution was moved"):
        extend_promise(file)
    assert file.read_text() == before


@pytest.mark.parametrize("module", MODULES.values(), ids=operator.attrgetter("__name__"))
def test_all_is_the_whole_public_api(module):
    visible = {name for name, value in vars(module).items() if not name.startswith("_") and not inspect.ismodule(value)}
    assert visible == {name for name in module.__all__ if not inspect.ismodule(getattr(module, name))}


def test_every_public_name_has_a_docstring():
    assert [name for name, value in PUBLIC.items() if not value.__doc__] == []


def test_a_public_function_reports_its_public_module_and_every_object_pickles():
    for path, value in PUBLIC.items():
        package, _, name = f"gradice.{path}".rpartition(".")
        if inspect.isfunction(value):
            assert value.__module__ == ("gradice" if getattr(gd, name, None) is value else package), path
        if not isinstance(value, gd.Term):
            assert pickle.loads(pickle.dumps(value)) is value


def test_the_source_of_every_public_class_can_be_found():
    for value in filter(inspect.isclass, PUBLIC.values()):
        assert f"class {value.__name__}" in inspect.getsource(value)


def test_no_two_classes_share_a_name():
    sources = [path.read_text() for path in Path(gd.__file__).parent.rglob("*.py")]
    counts = Counter(name for source in sources for name in re.findall(r"^class (\w+)", source, re.MULTILINE))
    assert [name for name, count in counts.items() if count > 1] == []


def test_annotations_and_the_source_of_functions_can_still_be_found():
    for value in PUBLIC.values():
        if not isinstance(value, gd.Term):
            assert set(inspect.get_annotations(value)) <= set(typing.get_type_hints(value))
    assert "def sample(" in inspect.getsource(gd.sample)
    assert "def draw(" in inspect.getsource(gd.Score.draw)


def test_importing_gradice_loads_no_extra_and_starts_no_backend():
    # jax.distributed.initialize must come before the backend starts, and it rejects to run after that.
    code = (
        "import sys, jax, gradice; jax.config.update('jax_num_cpu_devices', 2);"
        "print([m for m in ('rich', 'matplotlib', 'safetensors', 'numpyro', 'tensorboardX') if m in sys.modules])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


if __name__ == "__main__":
    extend_promise(PINNED)
