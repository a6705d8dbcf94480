"""Makes pickles_cfe921b.pkl: the objects of `make_pickles.py`, and those that the release at commit cfe921b added.

Run it with that release installed. The file records what users have on their disks, so it is never made again.
"""

import pickle
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import gradice as gd
from tests.lm import tiny
from tests.released import make_pickles

FIXTURE = Path(__file__).with_name("pickles_cfe921b.pkl")
RECORDED_LOGIT, RECORDED_ROWS = 0.3, np.array([1.0, 2.0], np.float32)


def recorded_program(logit, rows):
    with gd.plate("rows", rows) as x:
        gd.cost("cost", jnp.exp(x * gd.sample("z", gd.Bernoulli(logits=logit), gd.Score(k=3))))


def build_objects():
    """Objects that users make themselves. The test makes them again, to compare the stored ones with."""
    objects = make_pickles.constructed()
    logits, key = jnp.array([0.3, -0.2, 0.1]), jax.random.key(0)
    with tempfile.TemporaryDirectory() as directory:
        transformer = gd.lm.load(tiny.write(directory))
    added = [
        *(gd.PPO(k=2), gd.Flip(flips=2), gd.DReG(), gd.IMLE(), gd.Standardized(), gd.GAE(jnp.ones(()))),
        *(gd.Subset(logits=logits, size=2), gd.Ranking(logits=logits), gd.Argmax(np.sign, logits)),
        *(gd.Drawn(jnp.ones(()), -0.5), gd.Reuse(2, 2), gd.nn.GRUDecoder(3, 2, key=key)),
        *(gd.extend.Neighbours(logits, logits, logits), gd.extend.Trajectory(*[logits] * 5)),
        *(gd.Flip().neighbours(family(logits=logits), logits > 0) for family in (gd.Bernoulli, gd.OneHot)),
        *(transformer, gd.lm.lora(transformer, 2, key=key), gd.Transition(logits, 1.0, False, False, logits)),
    ]
    return objects | {type(obj).__name__: obj for obj in added}


def build_results():
    """Objects that users receive."""
    decoder, key = gd.nn.GRUDecoder(3, 2, key=jax.random.key(0)), jax.random.key(0)

    def generate_tokens():
        return gd.generate("answer", decoder, jnp.array([1]), 2)

    def perturb_weights(weights):
        gd.cost("cost", gd.perturb("weights", weights, k=4, rank=1).sum())

    return make_pickles.results() | {
        "Record": gd.record(recorded_program)(RECORDED_LOGIT, RECORDED_ROWS, key=key),
        "Generation": gd.run(generate_tokens)(key=key),
        "Graph of a sequence": gd.trace(generate_tokens)(key=key),
        "Graph of a population": gd.trace(perturb_weights)(jnp.ones((2, 2)), key=key),
    }


if __name__ == "__main__":
    names = make_pickles.names() | {
        f"{module}.{name}": getattr(getattr(gd, module), name)
        for module in ("lm", "extend")
        for name in getattr(gd, module).__all__
    }
    groups = {"constructed": build_objects(), "results": build_results(), "names": names}
    pickles = {group: {name: pickle.dumps(obj) for name, obj in objects.items()} for group, objects in groups.items()}
    FIXTURE.write_bytes(pickle.dumps(pickles))
