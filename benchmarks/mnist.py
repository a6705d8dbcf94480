"""The quality of each estimator on MNIST, against wall time: python -m benchmarks.mnist PATH

PATH is mnist.npz as Keras downloads it. Each method trains the same VAE, with 200 Bernoulli latents, from the same
weights on the same batches. Results are saved in --out as they finish, and a later run does only what is missing.
"""

import argparse
import importlib.util
import itertools
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradice as gd
from benchmarks.timing import time_paired

K, BATCH, PIXELS, LATENTS = 2, 100, 784, 200
TRAINING_IMAGES, EVALUATION_IMAGES = 50_000, 10_000
EVALUATIONS = (0.02, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, 1.0)  # as shares of the run
REFERENCE_METHOD, NUMPYRO, COMPARE = "leave-one-out", "numpyro", "compare"

ESTIMATORS: dict[str, Callable[[], Any]] = {
    REFERENCE_METHOD: lambda: gd.Score(k=K),
    "default": lambda: None,
    "flip": lambda: gd.Flip(),
    "disarm": lambda: gd.DisARM(),
    "straight-through": lambda: gd.StraightThrough(k=K),
    "no-baseline": lambda: gd.Score(k=K, baseline=None),
    "arm": lambda: gd.ARM(),
    "reinmax": lambda: gd.ReinMax(k=K),
    "gumbel-softmax": lambda: gd.GumbelSoftmax(k=K),
    "arms": lambda: gd.ARMS(k=K),
    "rebar": lambda: gd.REBAR(),
    "relax": lambda: gd.RELAX(gd.nn.MLP([LATENTS, 200, 1], jnp.tanh), k=K),
    "unordered-set": lambda: gd.UnorderedSet(k=K),
    "without-replacement": lambda: gd.WithoutReplacement(k=K),
    "sum-and-sample": lambda: gd.SumAndSample(k=K),
}
LEFT_OUT = {
    "Enumerate": "an image has 2²⁰⁰ outcomes",
    "MeasureValued": "it decodes hundreds of samples for an image, which makes a step tens of times slower",
    "Importance": "it needs a proposal, and with the posterior as that it is no-baseline",
    "Pathwise, Antithetic, LAX, GumbelSparsemax, GumbelEntmax": "they do not apply to a Bernoulli site",
}
X_LABELS = {"seconds": "seconds of training, with compiling", "step": "training steps"}
METHODS = [REFERENCE_METHOD, NUMPYRO, *(name for name in ESTIMATORS if name != REFERENCE_METHOD)]


def leaky_relu(x):
    return jax.nn.leaky_relu(x, 0.3)


class VAE(gd.Module):
    def __init__(self, estimator, seed):
        init, keys = jax.nn.initializers.glorot_uniform(), jax.random.split(jax.random.key(seed))
        self.encoder = gd.nn.MLP([PIXELS, 200, 200, LATENTS], leaky_relu, init=init, key=keys[0])
        self.decoder = gd.nn.MLP([LATENTS, 200, 200, PIXELS], leaky_relu, init=init, key=keys[1])
        self.estimator = estimator  # here, so that one that learns is trained with the rest

    def weights(self):
        networks = {"encoder": self.encoder, "decoder": self.decoder}
        return {name: [(i.weight.value, i.bias.value) for i in net.layers] for name, net in networks.items()}


def negative_elbo(model, images):
    with gd.plate("data", images.astype(float)) as x:
        q = gd.Bernoulli(logits=model.encoder(x))
        z = gd.sample("z", q, model.estimator)
        gd.cost("reconstruction", -gd.Bernoulli(logits=model.decoder(z)).log_prob(x).sum())
        gd.cost("kl", q.kl(gd.Bernoulli(logits=0.0)).sum())


@jax.jit
def elbo(weights, images):
    """The mean ELBO with one true draw for an image. It judges every method, so it uses none of their libraries."""

    def network(layers, x):
        for weight, bias in layers[:-1]:
            x = leaky_relu(x @ weight + bias)
        return x @ layers[-1][0] + layers[-1][1]

    logits = network(weights["encoder"], images)
    p = jax.nn.sigmoid(logits)
    pixels = network(weights["decoder"], jax.random.bernoulli(jax.random.key(0), p))
    kl = p * logits - jax.nn.softplus(logits) + np.log(2)
    return ((images * pixels - jax.nn.softplus(pixels)).sum(-1) - kl.sum(-1)).mean()


@dataclass(frozen=True)
class Learner:
    """One library's training of a model.

    Attributes:
        step: Trains on a batch, and returns an array to wait for.
        weights: The current weights, as `VAE.weights` has them.
        encoder_gradient: Maps a batch and a key to the batch-mean gradient. It is valid until the first step.
    """

    step: Callable[[np.ndarray], jax.Array]
    weights: Callable[[], Any]
    encoder_gradient: Callable[[np.ndarray, jax.Array], Any]


def make_gradice_learner(model: VAE) -> Learner:
    loss, optimizer = gd.expectation(negative_elbo), gd.Optimizer(model, optax.adam(1e-3))

    @gd.jit(donate=True)
    def step(images):
        optimizer.update(gd.grad(loss)(model, images))
        return model.decoder.layers[-1].bias.value[0]

    gradient = gd.jit(lambda images, key: gd.grad(loss, wrt="encoder")(model, images, key=key))
    return Learner(step, model.weights, gradient)


def make_numpyro_learner(model: VAE, k: int, seed: int) -> Learner:
    from benchmarks.peers.numpyro import vae

    svi = vae(**model.weights(), k=k)
    state = svi.init(jax.random.key(seed), jnp.zeros((BATCH, PIXELS)))
    update = jax.jit(lambda state, images: svi.update(state, images.astype(float)), donate_argnums=0)

    def step(images):
        nonlocal state
        state, loss = update(state, images)
        return loss

    @jax.jit
    @jax.grad
    def gradient(encoder, decoder, images, key):
        weights = {"encoder": encoder, "decoder": decoder}
        return svi.loss.loss(key, weights, svi.model, svi.guide, images.astype(float)) / len(images)

    def weights():
        return svi.get_params(state)

    return Learner(step, weights, lambda images, key: gradient(weights()["encoder"], weights()["decoder"], images, key))


def binarize(grey: np.ndarray, random: np.random.Generator) -> np.ndarray:
    """A pixel is on with probability grey / 255, for one random byte."""
    return random.integers(255, size=grey.shape, dtype=np.uint8) < grey


def batches(grey: np.ndarray, seed: int) -> Iterator[np.ndarray]:
    random = np.random.default_rng(seed)
    while True:
        for rows in random.permutation(len(grey)).reshape(-1, BATCH):
            yield binarize(grey[rows], random)


def train(learner: Learner, grey: np.ndarray, steps: int, seed: int) -> dict[str, Any]:
    """The ELBO at a few points. The clock runs for compiling and for making batches, and stops for evaluation."""
    held = jnp.asarray(binarize(grey[:EVALUATION_IMAGES], np.random.default_rng(0)), float)
    stream, curve, done, seconds = batches(grey, seed), [], 0, 0.0
    for stop in sorted({1} | {max(1, round(share * steps)) for share in EVALUATIONS}):
        start = time.perf_counter()
        for images in itertools.islice(stream, stop - done):
            result = learner.step(images)
        jax.block_until_ready(result)
        done, seconds = stop, seconds + time.perf_counter() - start
        curve.append({"step": done, "seconds": seconds, "elbo": float(elbo(learner.weights(), held))})
    return {"curve": curve}


def measure_encoder_variance(learner: Learner, fixed_batches: list[np.ndarray], draws: int) -> float:
    """The variance of each entry of the encoder's gradient on a fixed batch, averaged over entries and batches."""
    variances = []
    for seed, images in enumerate(fixed_batches):
        gradients = [learner.encoder_gradient(images, key) for key in jax.random.split(jax.random.key(seed), draws)]
        flat = np.stack([np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(g)]) for g in gradients])
        variances.append(flat.var(0, ddof=1).mean())
    return float(np.mean(variances))


def load_reference_model(checkpoint: Path, estimator: Any) -> VAE:
    model = VAE(estimator, 0)
    gd.load(checkpoint, {"encoder": model.encoder, "decoder": model.decoder})
    return model


def compare_with_numpyro(
    estimators: list[Any], checkpoint: Path, grey: np.ndarray, draws: int, seed: int
) -> list[dict[str, Any]]:
    """The variance and the step's time of each estimator, and of NumPyro's, all measured by the same code."""
    first, *fresh = itertools.islice(batches(grey, seed + 1), 6)
    learners = {f"gradice, {own!r}": make_gradice_learner(load_reference_model(checkpoint, own)) for own in estimators}
    if importlib.util.find_spec("numpyro"):
        # More samples spread a step's fixed cost, and gd.compare tries four, so NumPyro may have as many.
        for k in (K, 4):
            learners[f"NumPyro, TraceGraph_ELBO({k})"] = make_numpyro_learner(
                load_reference_model(checkpoint, None), k, seed
            )
    variances = {
        name: measure_encoder_variance(own, fresh, max(2, draws // len(fresh))) for name, own in learners.items()
    }
    timings = time_paired({name: lambda own=own: own.step(first) for name, own in learners.items()})
    return [
        {"name": name, "variance": variances[name], "seconds": timing.seconds, "time_ratio": timing.ratio}
        for name, timing in timings.items()
    ]


def compare(checkpoint: Path, grey: np.ndarray, draws: int, seed: int) -> dict[str, Any]:
    """`gd.compare` at the reference model, and then its choice beside NumPyro."""
    model, images = load_reference_model(checkpoint, ESTIMATORS[REFERENCE_METHOD]()), next(batches(grey, seed + 1))
    comparison = gd.compare(negative_elbo, model, images, key=jax.random.key(seed), wrt="encoder", draws=draws)
    rows = compare_with_numpyro([comparison.best["z"]], checkpoint, grey, draws, seed)
    return {"draws": draws, "table": repr(comparison), "rows": rows}


def format_markdown(headings: list[str], rows: list[list[str]]) -> str:
    lines = [headings, ["---", *["--:"] * (len(headings) - 1)], *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def format_training_table(curves: dict[str, list[dict[str, Any]]], steps: int) -> str:
    shown = sorted({max(1, round(0.2 * steps)), steps})
    rows = []
    for name, curve in curves.items():
        elbos = [f"{point['elbo']:.1f}" for point in curve if point["step"] in shown]
        first, total = curve[0]["seconds"], curve[-1]["seconds"]
        rows.append([name, *elbos, f"{first:.1f}", f"{(total - first) / (steps - 1) * 1e3:.2f}", f"{total:.1f}"])
    headings = ["Method", *(f"ELBO at step {step:,}" for step in shown), "First step, s", "Later steps, ms", "Total, s"]
    return format_markdown(headings, rows)


def format_variance_table(rows: list[dict[str, Any]]) -> str:
    cells = [
        [
            row["name"],
            f"{row['variance']:.3g}",
            f"{row['seconds'] * 1e3:.2f}",
            f"{row['time_ratio']:.2f}",
            f"{row['variance'] / rows[0]['variance'] * row['time_ratio']:.3g}",
        ]
        for row in rows
    ]
    headings = ["Encoder gradient variance", "Training step, ms", "Time, relative", "Variance × time, relative"]
    return format_markdown(["Method", *headings], cells)


def plot(curves: dict[str, list[dict[str, Any]]], path: Path, against: str) -> None:
    from matplotlib import colormaps
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    ax = figure.subplots()
    palette = colormaps["tab20"].colors
    colours = dict(zip(ESTIMATORS, palette[::2] + palette[1::2], strict=False)) | {NUMPYRO: "black"}
    for name, curve in sorted(curves.items(), key=lambda item: -np.nan_to_num(item[1][-1]["elbo"], nan=-np.inf)):
        # The first point is the untrained model, far below the rest.
        xs, elbos = ([point[field] for point in curve[1:]] for field in (against, "elbo"))
        label = "NumPyro" if name == NUMPYRO else name
        ax.plot(xs, elbos, ".--" if name == NUMPYRO else ".-", color=colours[name], linewidth=1.3, label=label)
    low, high = ax.get_ylim()
    best = np.nanmax([point["elbo"] for curve in curves.values() for point in curve])
    ax.set_ylim(max(low, best - 110), min(high, best + 5))  # a method that diverges must not flatten the others
    ax.set(xlim=0, xlabel=X_LABELS[against], ylabel="training ELBO, nats")
    ax.set_title(f"A VAE with {LATENTS} Bernoulli latents on MNIST")
    ax.grid(alpha=0.25)
    ax.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, fontsize=9)
    figure.savefig(path, dpi=100)


@dataclass(frozen=True)
class Results:
    """A directory with a JSON file for each method. A file from other settings counts as missing."""

    directory: Path
    settings: dict[str, int]

    @property
    def checkpoint(self) -> Path:
        return self.directory / f"{REFERENCE_METHOD}.safetensors"

    def read(self, name: str) -> dict[str, Any] | None:
        path = self.directory / f"{name}.json"
        result = json.loads(path.read_text()) if path.exists() else None
        return result if result and result["settings"] == self.settings else None

    def write(self, name: str, result: dict[str, Any]) -> None:
        partial = self.directory / f"{name}.partial"
        partial.write_text(json.dumps({"settings": self.settings, **result}, indent=1))
        partial.replace(self.directory / f"{name}.json")


def run(name: str, grey: np.ndarray, results: Results, options: argparse.Namespace) -> str:
    """Does one method or the comparison, unless it is done already, and says how that went."""
    if (earlier := results.read(name)) and (name != COMPARE or earlier.get("draws") == options.draws):
        return "done earlier"
    if name == NUMPYRO and not importlib.util.find_spec("numpyro"):
        return "skipped, since NumPyro is not installed"
    if name == COMPARE and not results.read(REFERENCE_METHOD):
        return f"skipped, since it needs the model of {REFERENCE_METHOD}"
    start = time.perf_counter()
    gd.seed(options.seed)
    if name == COMPARE:
        result = compare(results.checkpoint, grey, options.draws, options.seed)
    else:
        model = VAE(None if name == NUMPYRO else ESTIMATORS[name](), options.seed)
        learner = make_numpyro_learner(model, K, options.seed) if name == NUMPYRO else make_gradice_learner(model)
        result = train(learner, grey, options.steps, options.seed)
        if name == REFERENCE_METHOD:
            gd.save(results.checkpoint, {"encoder": model.encoder, "decoder": model.decoder})
    results.write(name, result)
    return f"done in {time.perf_counter() - start:.0f} s"


def report(results: Results, against: str) -> None:
    curves = {name: result["curve"] for name in METHODS if (result := results.read(name))}
    if curves:
        print(f"\n{format_training_table(curves, results.settings['steps'])}\n")
    for names, reason in LEFT_OUT.items():
        print(f"- Left out: {names}, because {reason}.")
    if comparison := results.read(COMPARE):
        print(
            f"\nAt the {REFERENCE_METHOD} model:\n\n```\n{comparison['table']}\n```\n\n"
            f"{format_variance_table(comparison['rows'])}"
        )
    if curves and importlib.util.find_spec("matplotlib"):
        plot(curves, results.directory / "mnist.png", against)
        print(f"\nThe plot is {results.directory / 'mnist.png'}")
    elif curves:
        print("\nThere is no plot, since matplotlib is not installed.")


def load_images(path: Path) -> np.ndarray:
    with np.load(path) as arrays:
        images = arrays["x_train"]
    if images.dtype != np.uint8 or images.shape[1:] != (28, 28) or len(images) < TRAINING_IMAGES:
        raise ValueError(f"x_train is {images.dtype} {images.shape}, and not uint8 (60000, 28, 28)")
    return images[:TRAINING_IMAGES].reshape(-1, PIXELS)


def main() -> None:
    everything = [*METHODS[:7], COMPARE, *METHODS[7:]]  # the headline figures first, in case the run is cut short
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("path", type=Path, metavar="PATH")
    parser.add_argument("--steps", type=int, default=10_000)
    parser.add_argument(
        "--only", nargs="*", choices=everything, metavar="NAME", help=f"of {', '.join(everything)}; none to only report"
    )
    parser.add_argument("--out", type=Path, default=Path("build/mnist"), metavar="DIR")
    parser.add_argument("--draws", type=int, default=100, help="the gradients behind each variance")
    parser.add_argument("--against", choices=list(X_LABELS), default="seconds", help="the plot's horizontal axis")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.steps < 2 or options.draws < 2 or options.seed < 0:
        parser.error("--steps and --draws must be at least 2, and --seed at least 0")
    try:
        grey = load_images(options.path)
    except (OSError, KeyError, TypeError, ValueError) as error:
        parser.error(f"{options.path} is not mnist.npz: {error}")
    options.out.mkdir(parents=True, exist_ok=True)
    results = Results(options.out, {"steps": options.steps, "seed": options.seed})
    for name in everything:
        if options.only is None or name in options.only:
            print(f"{name}: {run(name, grey, results, options)}", flush=True)
    report(results, options.against)


if __name__ == "__main__":
    main()
