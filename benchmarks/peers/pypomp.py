"""pypomp's differentiable particle filter, on a model of benchmarks/particles.py. It resamples at every step."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
from pypomp import Pomp, functional
from pypomp.core.model_mechanics import vectorized
from pypomp.core.parameters import PompParameters

PARAMETER_NAMES = "a", "b", "c"


def compile_filter(model, ys, count):
    """A function of a key that returns the value and gradient. pypomp fixes the parameter names of its callbacks."""
    initial, structure = jax.tree.flatten(model.initial)
    names = [f"x{index}" for index in range(len(initial))]

    def unpack(X_, theta_):
        return [theta_[name] for name in PARAMETER_NAMES], structure.unflatten(X_[name] for name in names)

    def initialize(theta_, key, covars, t0):
        return dict(zip(names, initial, strict=True)) | {"_logw": 0.0}

    @vectorized
    def advance(X_, theta_, key, covars, t, dt):
        state, score = model.advance(*unpack(X_, theta_), key)
        return dict(zip(names, jax.tree.leaves(state), strict=True)) | {"_logw": X_["_logw"] + score}

    def observe(Y_, X_, theta_, covars, t):
        return jax.scipy.stats.norm.logpdf(Y_["y"], *model.get_observation_law(*unpack(X_, theta_)))

    struct = Pomp(
        ys=pd.DataFrame({"y": np.asarray(ys)}, index=1.0 + np.arange(len(ys))),
        theta=PompParameters(dict(zip(PARAMETER_NAMES, model.theta.tolist(), strict=True))),
        t0=0.0,
        nstep=1,
        rinit=initialize,
        rproc=advance,
        dmeas=observe,
        statenames=[*names, "_logw"],
    ).to_struct()
    compiled = jax.jit(
        jax.value_and_grad(lambda theta, key: functional.pop(struct, theta[None], count, 1.0, key[None])[0])
    )
    return lambda key: compiled(jnp.asarray(model.theta), key)
