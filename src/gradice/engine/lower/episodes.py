"""Lowers `gd.end_episode` to one more carry of its scan: the number of steps since the episode began."""

import jax.numpy as jnp
import numpy as np

from gradice.core.errors import GradiceError
from gradice.engine.build.builder import Builder
from gradice.engine.ir.axes import Slot
from gradice.engine.ir.program import Episodes, Reduction
from gradice.engine.ir.steps import Carry


def lower_end_episode(builder: Builder, done: Slot, remaining: Slot) -> Episodes:
    if not builder.get_time_axes():
        raise GradiceError("gd.end_episode is outside any gd.scan. Call it in the body of the scan over time.")
    axis = builder.get_time_axes()[-1]
    if builder.axes[axis].starts is not None:
        raise GradiceError(
            "gd.end_episode is called twice in one gd.scan. Call it once, and join the reasons with `|`."
        )
    ends = builder.select_or(done, False)
    with builder.use_predicate(None), builder.use_label("episodes"):
        following = builder.add_slot(builder.avals[zero := builder.add_constant(np.int32(0))])
        (age,) = builder.emit_like(Carry, [zero], axis, following, False, "the episode's length")
        builder.fill([following], [builder.call(lambda ends, age: jnp.where(ends, 0, age + 1), ends, age)])
        builder.update_measure(axis, starts=builder.call(lambda age: age == 0, age))
        remaining = guess = builder.call(lambda ends, x: jnp.where(ends, x, 0), ends, remaining)
        if (discount := builder.axes[axis].discount) is not None:
            builder.update_measure(
                axis, weights=builder.call(lambda rate, age: rate ** age.astype(rate.dtype), discount, age)
            )
            guess = builder.call(jnp.multiply, remaining, discount)
    return Episodes(axis, ends, remaining, Reduction("gd.end_episode", guess, tuple(builder.within)))
