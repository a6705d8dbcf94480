"""The errors and warnings that gradice raises. Each message names the site, plate or variable, and the fix."""


class GradiceError(Exception):
    """The base of every error that gradice raises."""


class ExposeError(GradiceError):
    """Python code requested the concrete value of a sample, as `if z:` does."""


class PlateError(GradiceError):
    """Plates were combined in a way that has no meaning, or that is too large."""


class EstimatorError(GradiceError):
    """An estimator cannot give the derivative that was requested."""


class StateError(GradiceError):
    """A change of state would be lost, leaked or malformed."""


class CheckpointError(GradiceError):
    """A checkpoint or run directory is damaged, or does not fit the object that loads it."""


class ArgumentError(GradiceError, ValueError, TypeError):
    """An argument has a wrong type or value. It is also a `ValueError` and a `TypeError`."""
