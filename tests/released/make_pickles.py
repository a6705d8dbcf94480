"""Makes pickles_0_1_0.pkl, which holds a pickle of each public thing that gradice 0.1.0 could pickle.

Run it with that release installed. The file records what users have on their disks, so it is never made again.
"""

import pickle
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradice as gd

FIXTURE = Path(__file__).with_name("pickles_0_1_0.pkl")


def constructed():
    """Objects that users make themselves. The test makes them again, to compare the old ones with."""
    gd.seed(0)
    logits, weight = jnp.array([0.3, -0.2, 0.1]), gd.TrainVar(jnp.arange(3.0))
    layers = [
        gd.nn.MLP([2, 2, 2]),
        gd.nn.Sequential(gd.nn.Linear(2, 2), gd.nn.LayerNorm(2), gd.nn.BatchNorm(2), gd.nn.Dropout(0.5)).eval(),
        gd.nn.Conv(1, 1, (2,)),
        gd.nn.ConvTranspose(1, 1, (2,)),
        gd.nn.Embed(2, 2),
        gd.nn.GRUCell(2, 2),
    ]
    plain = "ARM ARMS Antithetic DisARM Enumerate GumbelEntmax GumbelSoftmax GumbelSparsemax MeasureValued Pathwise "
    plain += "REBAR ReinMax Score StraightThrough SumAndSample UnorderedSet WithoutReplacement LeaveOneOut "
    plain += "MovingAverage Normal Context Module Callback EarlyStopping FullBackprop"
    term = gd.term(np.subtract, name="difference")
    objects = [
        *layers,
        *(getattr(gd, name)() for name in plain.split()),
        *(family(logits=logits) for family in (gd.Bernoulli, gd.Categorical, gd.OneHot)),
        *(method(4, 0.1, 2) for method in (gd.TruncatedES, gd.PES, gd.ESSingle)),
        *(gd.RELAX(gd.nn.Linear(3, 1)), gd.LAX(gd.nn.Linear(3, 1)), gd.Learned(jnp.ones(()))),
        *(gd.Importance(gd.Bernoulli(probs=0.5)), gd.Draws(logits), gd.Downstream(logits)),
        *(weight, gd.StateVar(3), gd.TrainRef(weight), gd.RandomState(1), layers[0].vars()),
        *(gd.state(layers[0]), gd.state(layers[1]).flat_state(), gd.create_path_filters({"a": "x"})),
        *(term, 2 * (term * np.exp) / np.exp + term, gd.Every(2, print)),
        *(gd.FullES(4, 0.1), gd.TruncatedBackprop(2), gd.Unroll(max, min, 3)),
    ]
    return {type(obj).__name__: obj for obj in objects}


def results():
    """Objects that users receive."""

    def program(model, xs):
        with gd.plate("rows", xs) as x:
            z = gd.sample("z", gd.Bernoulli(logits=model(x)[0]), gd.Enumerate())
            gd.cost("cost", z)
            return z

    model, xs, key = gd.nn.Linear(1, 1, init=jax.nn.initializers.ones), jnp.array([[0.3], [0.3]]), jax.random.key(0)
    system, report = gd.Unroll(lambda theta, key: theta, lambda theta, x, t: (x, x), 2), gd.LoadReport(("a",), (), ())
    trainer = gd.Trainer(program, model, optax.sgd(0.1))
    objects = [
        gd.expectation(program, has_aux=True)(model, xs)[1],
        graph := gd.trace(program)(model, xs),
        graph.plates["rows"],
        gd.check(program, model, xs, key=key, progress=False),
        gd.compare(program, model, xs, key=key, estimators={"z": [gd.Score()]}, draws=200, progress=False),
        trainer.fit([xs], steps=2, validation=[xs], best="loss", progress=False),
        trainer.best,
        gd.PES(2, 0.1, 1).init(system, 1.0, key),
        report,
    ]
    return {type(obj).__name__: obj for obj in objects}


def names():
    """The public classes and functions, which are pickled by name."""
    found = {name: getattr(gd, name) for name in gd.__all__} | {f"nn.{n}": getattr(gd.nn, n) for n in gd.nn.__all__}
    return {name: value for name, value in found.items() if hasattr(value, "__qualname__")}


if __name__ == "__main__":
    groups = {"constructed": constructed(), "results": results(), "names": names()}
    pickles = {group: {name: pickle.dumps(obj) for name, obj in found.items()} for group, found in groups.items()}
    FIXTURE.write_bytes(pickle.dumps(pickles))
