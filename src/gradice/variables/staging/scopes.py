"""Where reads and writes of variables go.

Each thread has a stack of scopes. The bottom one uses the value stored in the variable. A transform or a substitution
pushes a scope that handles reads and writes itself, so a tracer never reaches a variable that outlives it, other
threads see nothing, and an exception leaves nothing to undo.
"""

from contextvars import ContextVar
from typing import Any, NamedTuple, Self

from gradice.core.tracing.traces import get_current_trace, get_trace_state, is_top_level


class Origin(NamedTuple):
    """Where a variable or a module was made.

    Attributes:
        scopes: A token for each scope that was open.
        trace: The JAX transform that was running, if any.
        is_copy: Whether it is the copy of an argument that a plain JAX transform made, and will throw away.
    """

    scopes: tuple[object, ...] = ()
    trace: object = None
    is_copy: bool = False


class Stateful:
    """The base of variables and modules, which transforms pass by reference."""

    __slots__ = ("__dict__", "__weakref__", "_gradice_origin")
    _gradice_origin: Origin

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        self = super().__new__(cls)
        object.__setattr__(self, "_gradice_origin", Origin(get_current_scope().tokens, get_trace_state()))
        return self

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)  # without this, a class that defines __new__ ignores stray arguments


class Cell(Stateful):
    """Storage for one value. It is all that scopes and pytree flattening need to know of a `Variable`."""

    __slots__ = ("_label", "_value")
    _value: Any
    _label: str  # its name in error messages

    @property
    def _target(self) -> Any:
        """The cell that stores the value: this one, unless it is a reference to another."""
        return self


def get_origin(obj: Stateful) -> Origin:
    return object.__getattribute__(obj, "_gradice_origin")  # bypasses `touch`: this is not a use


class Scope:
    """Delegates every operation to the scope that was open when it was made. Entering it makes it the current one."""

    def __init__(self) -> None:
        self.parent = get_current_scope()
        self.tokens: tuple[object, ...] = (*self.parent.tokens, object())

    def __enter__(self) -> Self:
        self._reset = _current.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _current.reset(self._reset)

    def has_created(self, obj: Stateful) -> bool:
        """Whether `obj` was made while this scope was open."""
        return self.tokens[-1] in get_origin(obj).scopes

    def resolve[C: Cell](self, variable: C) -> C:
        """The variable that stands for `variable` here. The methods below take only its results."""
        return self.parent.resolve(variable)

    def read(self, variable: Cell) -> Any:
        return self.parent.read(variable)

    def can_write(self, variable: Cell) -> bool:
        """Whether a write made now would persist, and would leak no tracer."""
        return self.parent.can_write(variable)

    def write(self, variable: Cell, value: Any) -> None:
        self.parent.write(variable, value)

    def find_substitution(self, variable: Cell) -> "Scope | None":
        """The outermost scope that gives `variable` a temporary value."""
        return self.parent.find_substitution(variable)

    def touch(self, module: Stateful) -> None:
        """Records that the running code depends on the attributes of `module`."""
        self.parent.touch(module)

    def owns_trace(self) -> bool:
        """Whether the innermost running transform, if there is one, is gradice's own."""
        return self.parent.owns_trace()


class _Storage(Scope):
    """The bottom of every stack."""

    def __init__(self) -> None:
        self.tokens = ()

    def resolve[C: Cell](self, variable: C) -> C:
        return variable

    def read(self, variable: Cell) -> Any:
        return variable._value

    def can_write(self, variable: Cell) -> bool:
        return is_top_level() or _is_from_current_trace(variable)

    def write(self, variable: Cell, value: Any) -> None:
        variable._value = value

    def find_substitution(self, variable: Cell) -> None:
        return None

    def touch(self, module: Stateful) -> None:
        pass

    def owns_trace(self) -> bool:
        return is_top_level()


def _is_from_current_trace(variable: Cell) -> bool:
    origin = get_origin(variable)
    return not origin.is_copy and origin.trace == get_trace_state()


class Transaction(Scope):
    """Buffers the writes made under the running JAX transform, for the caller to return from it and commit.

    Variables made inside are local, and are read and written in place.

    Attributes:
        values: The value here of each variable that has been read or written.
        written: The latest value of each variable that has been written.
    """

    def __init__(self, values: dict[Any, Any] | None = None) -> None:
        super().__init__()
        self.values = dict(values or {})
        self.written: dict[Any, Any] = {}
        self.trace = get_current_trace()

    def fetch(self, variable: Cell) -> Any:
        """The value that `variable` starts with."""
        return self.parent.read(variable)

    def read(self, variable: Cell) -> Any:
        if self.has_created(variable):
            return variable._value
        if variable not in self.values:
            self.values[variable] = self.fetch(variable)
        return self.values[variable]

    def can_write(self, variable: Cell) -> bool:
        if self.has_created(variable):
            return _is_from_current_trace(variable)
        return self.owns_trace()

    def write(self, variable: Cell, value: Any) -> None:
        if self.has_created(variable):
            variable._value = value
        else:
            self.values[variable] = self.written[variable] = value

    def owns_trace(self) -> bool:
        return get_current_trace() is self.trace


STORAGE = _Storage()
_current: ContextVar[Scope] = ContextVar("scope", default=STORAGE)
get_current_scope = _current.get


def resolve_variable[C: Cell](variable: C) -> C:
    """The object by which the open scopes know `variable`. Two variables that share a value resolve to the same one."""
    return get_current_scope().resolve(variable._target)


def read_variable(variable: Cell) -> Any:
    """The value that `variable` has in the open scopes."""
    return get_current_scope().read(resolve_variable(variable))
