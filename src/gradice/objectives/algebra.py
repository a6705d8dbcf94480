"""Named loss terms, and their weighted sums."""

import functools
import inspect
import operator
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, overload

import jax
import jax.numpy as jnp

from gradice.core.context import Context
from gradice.core.errors import ArgumentError
from gradice.core.text import escape_unprintable, format_names, format_with_suggestions
from gradice.objectives import weights
from gradice.objectives.batches import compute_batch_mean
from gradice.objectives.weights import Weight


class Objective:
    """A weighted sum of terms. `+`, `-`, `*`, `/` and `sum` build new ones, and change none.

    A weight is a number, a scalar array or variable, or a function of the step such as an optax schedule. Weights
    multiply through nested sums.

    Args:
        parts: The terms and objectives to add.

    Raises:
        ArgumentError: If two different terms have one name.

    Example:
        ```python
        objective = gd.binary_cross_entropy + optax.linear_schedule(0, 1, 1000) * gd.kl_divergence
        gd.cost("elbo", objective.terms(context, logits=logits, labels=x, q=q, prior=prior))
        ```
    """

    __array_ufunc__ = None  # makes `np.float32(2) * term` come to `__rmul__`

    def __init__(self, parts: Iterable["Objective"]) -> None:
        given = list(parts) if isinstance(parts, Iterable) else []
        if not given or not all(isinstance(part, Objective) for part in given):
            raise ArgumentError(f"Objective takes a list of one or more terms, made with @gd.term, not {parts!r}.")
        self._parts = tuple(term for part in given for term in part.parts)
        by_name: dict[str, Term] = {}
        for term in self._parts:
            if not by_name.setdefault(term.name, term)._is_same_loss(term):
                raise ArgumentError(f"Two different terms are named {term.name!r}. Rename one with term.named(...).")

    @property
    def parts(self) -> tuple["Term", ...]:
        """The terms in the order written, each with its whole weight."""
        return self._parts

    def terms(self, context: Context, **values: Any) -> dict[str, jax.Array]:
        """Each term's weighted value, by name, ready for `gd.cost`. A term that occurs twice is computed once.

        Args:
            context: Gives weights their step, and per-example values their divisor.
            **values: Each term takes those that it names.

        Returns:
            A dict of scalars.
        """
        if not isinstance(context, Context):
            raise ArgumentError(
                f"An objective's first argument must be a gd.Context, not this {type(context).__name__}. "
                "Call objective(context, name=value, ...)."
            )
        occurrences: dict[str, list[Term]] = {}
        for term in self.parts:
            occurrences.setdefault(term.name, []).append(term)
        unweighted = {name: same[0]._compute_value(context, values) for name, same in occurrences.items()}
        with weights.allow_dtype_promotion():
            return {
                name: _apply_weight(
                    _sum_values(weights.evaluate_weight(t.weight, context.step) for t in same), unweighted[name]
                )
                for name, same in occurrences.items()
            }

    def __call__(self, context: Context, **values: Any) -> jax.Array:
        """The sum of `terms(context, **values)`, a scalar."""
        terms = self.terms(context, **values)
        with weights.allow_dtype_promotion():
            return _sum_values(terms.values())

    def _scale_by(self, weight: Weight) -> "Objective":
        return Objective(term._scale_by(weight) for term in self.parts)

    def __add__(self, other: Any) -> "Objective":
        return self if weights.is_number(other, 0) else Objective([self, _as_addend(other)])  # `sum` starts from 0

    def __radd__(self, other: Any) -> "Objective":
        return self + other

    def __sub__(self, other: Any) -> "Objective":
        return self if weights.is_number(other, 0) else self + -_as_addend(other)

    def __rsub__(self, other: Any) -> "Objective":
        return -self + other

    def __neg__(self) -> "Objective":
        return self._scale_by(-1)

    def __mul__(self, weight: Weight) -> "Objective":
        return self._scale_by(_as_weight(weight))

    __rmul__ = __mul__

    def __truediv__(self, weight: Weight) -> "Objective":
        return self._scale_by(weights.invert_weight(_as_weight(weight)))

    def __repr__(self) -> str:
        return f"Objective({' + '.join(term._format_formula() for term in self.parts)})"


class Term(Objective):
    """One named loss, with a weight. Make one with `@gd.term`, or subclass this and write `call`.

    The function returns a scalar or, outside a plate, one value per example with shape `(batch,)`. That is summed and
    divided by `context.global_batch_size`, or by its own length when that is `None`.

    Args:
        function: `function(context, ...)`, whose other parameters are filled by name. A subclass leaves it out.
        name: The name in costs and logs. The default is the function's, or the subclass's in snake case.
        weight: A number, a scalar array or variable, or a function of the step.

    Attributes:
        function: The function, or `None` for an instance of a subclass.
        name: The name.
        weight: The weight.
    """

    # These defaults let a subclass skip `super().__init__()`.
    function: Callable[..., Any] | None = None
    name: str = "term"
    weight: Weight = 1
    _inputs: Mapping[str, str] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "name" not in vars(cls):
            cls.name = re.sub(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", cls.__name__).lower()

    def __init__(self, function: Callable[..., Any] | None = None, *, name: str | None = None, weight: Weight = 1):
        if not callable(function) and (function is not None or type(self).call is Term.call):
            raise ArgumentError(f"A term needs a function, or a subclass with a call method, and got {function!r}.")
        if name is None:
            name = getattr(function, "__name__", self.name)
        vars(self).update(function=function, name=_as_name(name), weight=_as_weight(weight))
        if function is not None:
            self.__doc__ = function.__doc__

    def __setattr__(self, attribute: str, value: Any) -> None:
        if attribute in ("function", "name", "weight") and attribute in vars(self):
            raise AttributeError(f"A term's {attribute} is fixed. `weight * term` and term.named(...) make new terms.")
        super().__setattr__(attribute, value)

    @property
    def parts(self) -> tuple["Term", ...]:
        """This term alone."""
        return (self,)

    def call(self, context: Context, *args: Any, **values: Any) -> Any:
        """The loss before any weighting or averaging: a scalar, or shape `(batch,)`. Subclasses override it."""
        if self.function is None:
            raise ArgumentError(f"{type(self).__name__} must define call(self, context, ...).")
        return self.function(context, *args, **values)

    def named(self, name: str) -> "Term":
        """The same term under another name."""
        return self._replace_fields(name=_as_name(name))

    def with_inputs(self, **inputs: str) -> "Term":
        """The same term, reading other keywords: `gd.l1_loss.with_inputs(target="x")` takes its `target` from `x=`."""
        known = [parameter.name for parameter in self._list_parameters()[1:]]
        for parameter, keyword in inputs.items():
            if parameter not in known:
                raise ArgumentError(f"The term {self.name!r} has no input {format_with_suggestions(parameter, known)}.")
            if not isinstance(keyword, str):
                raise ArgumentError(f"with_inputs takes the names of keywords, as in {parameter}='x', not values.")
        return self._replace_fields(_inputs={**self._inputs, **inputs})

    @property
    def _loss(self) -> Callable[..., Any]:
        return self.function if type(self).call is Term.call and self.function is not None else self.call

    def _replace_fields(self, **changes: Any) -> "Term":
        """A plain term, and not a copy: a dataclass's copy would equal it in a jit cache, whatever its weight."""
        changed = Term(self._loss, name=self.name, weight=self.weight)
        vars(changed).update({"_inputs": self._inputs, **changes})
        return changed

    def _scale_by(self, weight: Weight) -> "Term":
        return self._replace_fields(weight=weights.multiply_weights(weight, self.weight))

    def _is_same_loss(self, other: "Term") -> bool:
        return self._loss == other._loss and self._inputs == other._inputs

    def _list_parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self._loss).parameters.values())

    def _select_arguments(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Those of `values` that the function names."""
        parameters = self._list_parameters()
        if not parameters or (parameters[0].name != "context" and parameters[0].name in values):
            raise ArgumentError(f"The term {self.name!r} must take the context as its first parameter.")
        arguments: dict[str, Any] = {}
        for parameter in parameters[1:]:
            keyword = self._inputs.get(parameter.name, parameter.name)
            if parameter.kind is parameter.VAR_KEYWORD:
                arguments = {**values, **arguments}
            elif keyword in values:
                arguments[parameter.name] = values[keyword]
            elif parameter.kind is not parameter.VAR_POSITIONAL and (
                parameter.default is parameter.empty or parameter.name in self._inputs
            ):
                raise ArgumentError(
                    f"The term {self.name!r} needs the keyword {keyword!r}, and was given "
                    f"{format_names(values) or 'none'}."
                )
        return arguments

    def _compute_value(self, context: Context, values: Mapping[str, Any]) -> jax.Array:
        return compute_batch_mean(self.name, self.call(context, **self._select_arguments(values)), context)

    def _format_formula(self) -> str:
        name = escape_unprintable(self.name)
        return name if weights.is_number(self.weight, 1) else f"{weights.format_weight(self.weight)} * {name}"

    def __repr__(self) -> str:
        return f"Term({self._format_formula()})"


@overload
def term(function: Callable[..., Any], *, name: str | None = None, weight: Weight = 1) -> Term: ...
@overload
def term(*, name: str | None = None, weight: Weight = 1) -> Callable[[Callable[..., Any]], Term]: ...
def term(function: Callable[..., Any] | None = None, *, name: str | None = None, weight: Weight = 1) -> Any:
    """Makes a function into a `Term`, as `@gd.term` or `@gd.term(name=..., weight=...)`.

    Args:
        function: Takes the context and then the keywords that it names. It returns a scalar or, outside a plate, one
            value per example with shape `(batch,)`.
        name: The name in costs and logs. The default is the function's.
        weight: A number, a scalar array or variable, or a function of the step.
    """
    make = functools.partial(Term, name=name, weight=weight)
    return make if function is None else make(function)


def _as_name(name: Any) -> str:
    if not isinstance(name, str) or not name:
        raise ArgumentError(f"A term's name must be a string that is not empty, not {name!r}.")
    return name


def _as_addend(other: Any) -> Objective:
    if not isinstance(other, Objective):
        raise ArgumentError(
            f"Only terms can be added to an objective, not this {type(other).__name__}. Make one with @gd.term."
        )
    return other


def _as_weight(weight: Any) -> Weight:
    if isinstance(weight, Objective):
        raise ArgumentError("One term cannot weigh another. Write their product as one function, with @gd.term.")
    weights.check_weight(weight)
    return weight


def _sum_values(values: Iterable[Any]) -> Any:
    return functools.reduce(operator.add, values)


def _apply_weight(weight: Any, value: jax.Array) -> jax.Array:
    """weight × value, where a weight of zero switches off even an infinite value, as it does in `gd.cost`."""
    if isinstance(weight, int | float):
        return weight * value if weight else jnp.zeros_like(value)
    return weight * jnp.where((weight == 0) & ~jnp.isfinite(value), 0, value)
