"""PPO on CartPole in JAX: `gd.Trainer` with `gd.Reuse`, against a hand-written PPO that is compiled whole.

One step is a window of 128 steps in 16 environments, and then 4 epochs of 4 minibatches on two 64-64 networks. The
hand-written version draws its noise before the loop, and runs only the policy in it. After the loop it runs the critic
once on all observations, and again on just the two of each environment that an estimate of the remaining cost needs.
"""

import argparse
import functools
import time

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradice as gd
from benchmarks.steps import init_mlp, mlp
from benchmarks.tables import format_duration, print_row, print_table
from benchmarks.timing import time_paired
from benchmarks.trainer import Fit

ENVS, WINDOW, EPOCHS, MINIBATCHES, TIME_LIMIT = 16, 128, 4, 4, 500
DISCOUNT, LAMBDA, CLIP, CRITIC_WEIGHT = 0.99, 0.95, 0.2, 0.5
ADAM = optax.adam(2.5e-4)
network = functools.partial(mlp, activation=jnp.tanh)


def inputs():
    """The weights, and each environment's position and the age of its episode."""
    params = {"actor": init_mlp([4, 64, 64, 2], 0), "critic": init_mlp([4, 64, 64, 1], 1)}
    positions = np.random.default_rng(2).uniform(-0.05, 0.05, (ENVS, 4)).astype("float32")
    return params, (jnp.asarray(positions), TIME_LIMIT - 4 * jnp.arange(1, ENVS + 1))  # so that some run out of time


def start(key, shape=()):
    return jax.random.uniform(key, (*shape, 4), minval=-0.05, maxval=0.05)


def advance(state, action, fresh):
    """One step of one environment (Barto, Sutton and Anderson 1983). An episode that ends starts again at `fresh`."""
    (position, age), push = state, 20.0 * action - 10
    _, speed, angle, spin = position
    cos, sin = jnp.cos(angle), jnp.sin(angle)
    pull = (push + 0.05 * spin**2 * sin) / 1.1
    turn = (9.8 * sin - cos * pull) / (0.5 * (4 / 3 - 0.1 * cos**2 / 1.1))
    final = position + 0.02 * jnp.stack([speed, pull - 0.05 * turn * cos / 1.1, spin, turn])
    fallen = (jnp.abs(final[0]) > 2.4) | (jnp.abs(final[2]) > np.pi / 15)
    ended = fallen | (age + 1 == TIME_LIMIT)
    return (jnp.where(ended, fresh, final), jnp.where(ended, 0, age + 1)), final, fallen, ended


class Agent(gd.Module):
    def __init__(self):
        params, state = inputs()
        self.params, self.state = jax.tree.map(gd.TrainVar, params), tuple(map(gd.StateVar, state))

    def __call__(self, name, x):
        return network([(weight.value, bias.value) for weight, bias in self.params[name]], x)


def program(agent):
    def step(state, t):
        policy, value = gd.Categorical(logits=agent("actor", state[0])), agent("critic", state[0])[0]
        baseline = gd.GAE(value, LAMBDA, discount=DISCOUNT, weight=CRITIC_WEIGHT * WINDOW)
        action = gd.sample("action", policy, gd.PPO(k=1, clip=CLIP, baseline=baseline, normalize=True))
        fresh = start(gd.key())
        state, final, fallen, ended = advance(state, action, fresh)
        gd.cost("reward", -1.0)
        gd.end_episode(ended | (t == WINDOW - 1), remaining=jnp.where(fallen, 0, agent("critic", final)[0]))
        return state, (action, fresh)

    with gd.plate("envs", [variable.value for variable in agent.state]) as state:
        state, draws = gd.scan(step, tuple(state), jnp.arange(WINDOW))
    for variable, value in zip(agent.state, gd.gather(state, "envs"), strict=True):
        variable.assign(value)
    return draws


def log_probs(params, observations, actions):
    logits = jax.nn.log_softmax(network(params["actor"], observations))
    return jnp.where(actions, logits[..., 1], logits[..., 0])


def values(params, observations):
    return network(params["critic"], observations)[..., 0]


def collect(params, state, key, draws=None):
    """The new state, and for each environment its observations, actions, log-probabilities, advantages and returns."""

    def step(state, x):
        action, fresh = x
        if draws is None:
            logits = network(params["actor"], state[0])
            action = (action < logits[:, 1] - logits[:, 0]).astype(int)
        following, final, fallen, ended = jax.vmap(advance)(state, action, fresh)
        return following, (state[0], action, final, fallen, ended)

    first, second = jax.random.split(key)
    xs = draws or (jax.random.logistic(first, (WINDOW, ENVS)), start(second, (WINDOW, ENVS)))
    state, (observations, actions, finals, fallen, ended) = jax.lax.scan(step, state, xs)
    flat = observations.reshape(-1, 4)
    value = values(params, flat).reshape(WINDOW, ENVS)
    # The time limit is longer than a window, so it cuts at most one episode of each environment.
    cut = ended & ~fallen
    at_cut, at_end = values(params, jnp.stack([finals[cut.argmax(0), jnp.arange(ENVS)], finals[-1]]))
    following = jnp.where(fallen, 0, jnp.where(cut, at_cut, jnp.concatenate([value[1:], at_end[None]])))

    def back(later, x):
        advantage = x[0] + DISCOUNT * LAMBDA * jnp.where(x[1], 0, later)
        return advantage, advantage

    advantages = jax.lax.scan(back, jnp.zeros(ENVS), (DISCOUNT * following - 1 - value, ended), reverse=True)[1]
    old = log_probs(params, flat, actions.ravel()).reshape(WINDOW, ENVS)
    return state, [x.swapaxes(0, 1) for x in (observations, actions, old, advantages, advantages + value)]


def plain_loss(params, batch):
    observations, actions, old, advantages, returns = (jax.lax.collapse(x, 0, 2) for x in batch)
    ratios = jnp.exp(log_probs(params, observations, actions) - old)
    advantages = (advantages - advantages.mean()) / (advantages.std() + 1e-8)
    surrogate = jnp.maximum(ratios * advantages, jnp.clip(ratios, 1 - CLIP, 1 + CLIP) * advantages)
    return WINDOW * (surrogate + CRITIC_WEIGHT * jnp.square(values(params, observations) - returns)).mean()


def improve(optimizer, params, moments, batch, minibatches):
    """One update for each row of `minibatches`, which holds the numbers of environments."""

    def update(carry, rows):
        params, moments = carry
        loss, grads = jax.value_and_grad(plain_loss)(params, [x[rows] for x in batch])
        updates, moments = optimizer.update(grads, moments, params)
        return (optax.apply_updates(params, updates), moments), loss

    return jax.lax.scan(update, (params, moments), minibatches)


class Plain:
    """A contender that takes all its steps in one compiled call."""

    def __init__(self):
        params, state = inputs()
        self.carry = params, ADAM.init(params), state, jax.random.key(0), jnp.zeros(())

    @staticmethod
    @jax.jit(donate_argnums=0)
    def train(carry, steps):
        def step(_, carry):
            params, moments, state, key, _ = carry
            key, acting, shuffling = jax.random.split(key, 3)
            state, batch = collect(params, state, acting)
            orders = jax.vmap(lambda key: jax.random.permutation(key, ENVS))(jax.random.split(shuffling, EPOCHS))
            (params, moments), losses = improve(ADAM, params, moments, batch, orders.reshape(EPOCHS * MINIBATCHES, -1))
            return params, moments, state, key, losses.mean()

        return jax.lax.fori_loop(0, steps, step, carry)

    def seconds_per_call(self, calls):
        began = time.perf_counter()
        self.carry = jax.block_until_ready(self.train(self.carry, calls))
        return (time.perf_counter() - began) / calls


class Ours(Fit):
    def __init__(self):
        self.trainer = gd.Trainer(program, Agent(), ADAM, reuse=gd.Reuse(EPOCHS, MINIBATCHES))
        self.data = self.batch_size = None


def check():
    """Gives gradice's draws to the plain version. Compares whole steps, and then the gradient of one minibatch.

    The trainer shuffles with a key of its own, so whole steps have one minibatch. Their rate is high enough to clip.
    """
    agent, optimizer, (params, state) = Agent(), optax.sgd(5e-4), inputs()
    agent.draws = gd.StateVar(jnp.zeros((ENVS, WINDOW), int)), gd.StateVar(jnp.zeros((ENVS, WINDOW, 4)))

    def keeping_draws(agent):
        for variable, value in zip(agent.draws, gd.gather(program(agent), "envs"), strict=True):
            variable.assign(value)

    def arrays(tree):
        return jax.tree.map(lambda variable: np.array(variable.value), tree, is_leaf=lambda x: hasattr(x, "assign"))

    def agree(ours, theirs):
        for a, b in zip(jax.tree.leaves(ours), jax.tree.leaves(theirs), strict=True):
            np.testing.assert_allclose(a, b, atol=5e-3 * np.abs(b).max())

    @jax.jit
    def plain_window(params, state, draws):
        return collect(params, state, jax.random.key(0), [x.swapaxes(0, 1) for x in draws])

    history = gd.Trainer(keeping_draws, agent, optimizer, reuse=gd.Reuse(EPOCHS)).fit(steps=1, progress=False)
    assert history["action/clipped"][0] > 0
    state, batch = plain_window(params, state, arrays(agent.draws))
    (moved, _), _ = improve(optimizer, params, optimizer.init(params), batch, jnp.tile(jnp.arange(ENVS), (EPOCHS, 1)))
    agree(*(jax.tree.map(np.subtract, new, params) for new in (arrays(agent.params), moved)))
    agree(arrays(agent.state), state)

    rows, record = jnp.array([9, 2, 14, 0]), gd.record(keeping_draws)(agent, key=jax.random.key(1))
    batch = plain_window(moved, state, arrays(agent.draws))[1]
    ours = gd.grad(gd.replay(keeping_draws))(agent, record=record.take(rows))
    agree(ours, jax.jit(jax.grad(plain_loss))(moved, [x[rows] for x in batch]))


def report(options):
    check()
    print_table("PPO", "Contender", "A window and its 16 updates", "× plain")
    for name, timing in time_paired(
        {"plain JAX": Plain(), "gradice": Ours()}, rounds=options.rounds, seconds=0.5
    ).items():
        print_row(name, format_duration(timing.seconds), f"{timing.ratio:.2f}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=21, help="turns for each contender")
    report(parser.parse_args())


if __name__ == "__main__":
    main()
