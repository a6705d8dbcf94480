import jax
import numpy as np

import gradice as gd


def test_the_traced_program_does_not_depend_on_memory_addresses():
    """Otherwise each process would miss the persistent cache."""

    def trace_gradient(model):
        compute_gradient = gd.jit(lambda: gd.grad(lambda model: sum(x.value.sum() for x in model))(model))
        return str(jax.make_jaxpr(compute_gradient)())

    first, second = ([gd.TrainVar(np.ones(size, "float32")) for size in range(1, 13)] for _ in range(2))
    assert trace_gradient(first) == trace_gradient(second)
