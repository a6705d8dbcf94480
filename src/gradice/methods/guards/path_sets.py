"""Dependency paths, which say how a value changes with the sample of a pathwise site, their *source*."""

from enum import IntEnum, auto
from typing import NamedTuple

from gradice.engine.ir.steps import Op


class PathKind(IntEnum):  # paths are hashed very often, and a plain Enum hashes in Python
    DIFFERENTIABLE = auto()
    SCORE = auto()  # through the distribution of a later site, whose estimator accounts for it
    DISCONTINUOUS = auto()  # through `op`, which can be discontinuous
    CERTAIN = auto()  # the value is `op`'s discontinuity plus a continuous part. It has a DISCONTINUOUS path too.
    STRAIGHT_THROUGH = auto()  # through `op`'s discontinuity, to which the user has given a derivative
    FINITENESS_TEST = auto()  # through `op`, which only tests for NaN or infinity, as `logsumexp` does
    STOPPED = auto()  # through `stop_gradient` or a custom derivative. That is `op` if it may hide a discontinuity.
    REJECTED = auto()  # it has no source. The value has passed `op`, which rejects derivatives, as a black box does.


class Path(NamedTuple):
    """One way in which a value depends on `source`."""

    kind: PathKind
    source: int | None = None
    op: Op | None = None


PathSet = frozenset[Path]
NO_PATHS: PathSet = frozenset()


def select_paths(paths: PathSet, kind: PathKind) -> PathSet:
    return frozenset(path for path in paths if path.kind is kind)


def drop_certain(paths: PathSet) -> PathSet:
    return paths - certain if (certain := select_paths(paths, PathKind.CERTAIN)) else paths


def replace_kind(paths: PathSet, old: PathKind, new: PathKind) -> PathSet:
    return frozenset(path._replace(kind=new) if path.kind is old else path for path in paths)


def to_score_paths(paths: PathSet) -> PathSet:
    """The paths of a scored sample, given those of its distribution."""
    remaining = frozenset(path for path in paths if path.kind is not PathKind.CERTAIN)
    return replace_kind(remaining, PathKind.DIFFERENTIABLE, PathKind.SCORE)


def find_sources(paths: PathSet, *kinds: PathKind) -> set[int | None]:
    return {path.source for path in paths if path.kind in kinds}


def find_discontinuous_sources(paths: PathSet) -> set[int | None]:
    """The sources in which a value with these paths may be discontinuous."""
    return {path.source for path in paths if path.op is not None and path.kind is not PathKind.FINITENESS_TEST}
