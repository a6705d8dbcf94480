"""`estimators=`: the choice of estimators from outside a program."""

from collections.abc import Collection, Mapping
from fnmatch import fnmatchcase
from typing import Any

from gradice.core.errors import ArgumentError, EstimatorError
from gradice.core.text import format_names, format_with_suggestions
from gradice.distributions.base import Distribution
from gradice.estimators.base import Estimator
from gradice.language.sites import check_estimator

type Estimators = Estimator | Mapping[str, Estimator] | None


class Overrides:
    """A policy by site names and globs. The last match wins."""

    def __init__(self, estimators: Estimators) -> None:
        self._is_single = isinstance(estimators, Estimator)
        choices = {"*": estimators} if isinstance(estimators, Estimator) else estimators
        if not isinstance(choices, Mapping | None) or not all(isinstance(key, str) for key in choices or ()):
            raise ArgumentError(
                f'estimators must be one estimator, or a dict such as {{"z": gd.Score(k=4)}}, not {estimators!r}.'
            )
        self._choices = dict(choices or {})
        self._seen: set[str] = set()  # it includes continuous samplers that need no site
        for pattern, estimator in self._choices.items():
            check_estimator(estimator, f"estimators[{pattern!r}]")

    def __call__(self, name: str, distribution: Distribution) -> Estimator | None:
        self._seen.add(name)
        return next((self._choices[key] for key in reversed(self._choices) if matches_site(name, key)), None)

    def check_used(self, sites: Collection[Any]) -> None:
        names = [site.name for site in sites]
        for pattern in () if self._is_single else self._choices:
            if not any(matches_site(name, pattern) for name in self._seen.union(names)):
                raise make_unknown_site_error("estimators", pattern, names)


def make_unknown_site_error(argument: str, key: Any, names: Collection[str]) -> EstimatorError:
    sites = f"The sites are {format_names(names)}." if names else "The program has none."
    return EstimatorError(f"The key {format_with_suggestions(str(key), names)} of {argument}= matches no site. {sites}")


def matches_site(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern)
