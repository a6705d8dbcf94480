"""The model that the command demonstrates: a variational autoencoder with binary latents."""

from collections.abc import Callable

import jax
import numpy as np
import optax

from gradice.core.context import Context
from gradice.distributions.bernoulli import Bernoulli
from gradice.estimators.antithetic.arm import ARM
from gradice.estimators.antithetic.arms import ARMS
from gradice.estimators.antithetic.disarm import DisARM
from gradice.estimators.base import Estimator
from gradice.estimators.relaxations.gumbel_softmax import GumbelSoftmax
from gradice.estimators.relaxations.reinmax import ReinMax
from gradice.estimators.relaxations.straight_through import StraightThrough
from gradice.estimators.score_function.score import Score
from gradice.language.costs import cost, metric
from gradice.language.keys import key
from gradice.language.plates import plate
from gradice.language.sites import sample
from gradice.methods.flip.estimator import Flip
from gradice.nn import MLP
from gradice.objectives.algebra import term
from gradice.variables.objects.module import Module
from gradice.variables.objects.variable import TrainVar

WARM_UP_STEPS = 500
OPTIMIZER = optax.adam(1e-3)

ESTIMATORS: dict[str, Callable[[], Estimator]] = {
    "disarm": DisARM,
    "flip": Flip,
    "score": Score,
    "arm": ARM,
    "arms": ARMS,
    "gumbel-softmax": GumbelSoftmax,
    "straight-through": StraightThrough,
    "reinmax": ReinMax,
}


def _leaky_relu(x: jax.Array) -> jax.Array:
    return jax.nn.leaky_relu(x, 0.3)


class VAE(Module):
    """Sized for its images: 784 pixels get 196 latents, and 64 pixels get 16."""

    def __init__(self, pixel_means: np.ndarray, key: jax.Array) -> None:
        pixel_count = len(pixel_means)
        latent_count, hidden_size = int(np.clip(pixel_count // 4, 8, 200)), int(np.clip(2 * pixel_count, 32, 200))
        encoder_key, decoder_key = jax.random.split(key)
        self.encoder = MLP([pixel_count, hidden_size, hidden_size, latent_count], _leaky_relu, key=encoder_key)
        self.decoder = MLP([latent_count, hidden_size, hidden_size, pixel_count], _leaky_relu, key=decoder_key)
        self.prior_logits = TrainVar(np.zeros(latent_count, np.float32))
        # Starting as the model of independent pixels leaves the latents only the rest to explain.
        self.decoder.layers[-1].vars()["bias"].assign(np.log(pixel_means / (1 - pixel_means)))

    def posterior(self, image: jax.Array) -> Bernoulli:
        return Bernoulli(logits=self.encoder(2 * image - 1))

    def likelihood(self, z: jax.Array) -> Bernoulli:
        return Bernoulli(logits=self.decoder(2 * z - 1))

    def prior(self) -> Bernoulli:
        return Bernoulli(logits=self.prior_logits.value)


@term
def reconstruction(context: Context, log_likelihood: jax.Array) -> jax.Array:
    return -log_likelihood


@term
def kl(context: Context, divergence: jax.Array) -> jax.Array:
    return divergence


OBJECTIVE = reconstruction + optax.linear_schedule(0.0, 1.0, WARM_UP_STEPS) * kl


def negative_elbo(model: VAE, images: jax.Array, context: Context) -> None:
    with plate("data", images) as intensities:
        x = Bernoulli(probs=intensities).sample(key())  # resampled in each step
        q = model.posterior(x)
        z = sample("z", q)
        log_likelihood, divergence = model.likelihood(z).log_prob(x).sum(), q.kl(model.prior()).sum()
        cost("loss", OBJECTIVE.terms(context, log_likelihood=log_likelihood, divergence=divergence))
        metric("elbo", log_likelihood - divergence)
