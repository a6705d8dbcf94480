"""Functions from IR to IR, which run between lowering and analysis. `plan.py` lists them in order."""
