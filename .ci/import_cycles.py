"""Fails if any files of the package import each other, directly or through others.

Imports inside functions and under TYPE_CHECKING count. `lint-imports` checks the order of the packages.
"""

import graphlib
import sys

import grimp

graph = grimp.build_graph("gradice", cache_dir=None)
imports = {module: graph.find_modules_directly_imported_by(module) for module in sorted(graph.modules)}
try:
    graphlib.TopologicalSorter(imports).prepare()
except graphlib.CycleError as error:
    sys.exit("These files form a cycle, in which each imports the next:\n  " + "\n  ".join(reversed(error.args[1])))
