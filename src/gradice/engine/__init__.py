"""The compiler, from a traced program to its surrogate loss. `plan.py` lists the passes in order."""
