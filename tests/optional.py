"""Libraries that do not install on every supported Python."""

import pytest


class OptionalModule:
    """Imports a module on first use, and skips the test that uses it if it is missing.

    Use it only inside a test or a function that a test calls. At import time it would skip the whole file.
    """

    def __init__(self, name):
        self._name = name

    def __getattr__(self, attribute):
        if attribute.startswith("_") or attribute == "pytestmark":  # pytest inspects a test module's globals
            raise AttributeError(attribute)
        return getattr(pytest.importorskip(self._name), attribute)


distrax = OptionalModule("distrax")
rlax = OptionalModule("rlax")
