"""Learns the two levels of an (s, S) inventory policy, in plain JAX, and compares its cost with a grid search.

When the stock falls below s, an order with a fixed fee fills it up to S. `jax.grad` sees no effect of s at all.
"""

import argparse

import jax
import jax.numpy as jnp
import optax

import gradice as gd

DAY_COUNT, HOLDING_COST, SHORTAGE_COST, ORDER_FEE = 50, 1.0, 5.0, 30.0


def simulate_cost(levels, key):
    def simulate_day(stock, demand):
        stock -= demand
        orders = stock < levels[0]
        cost = HOLDING_COST * jnp.maximum(stock, 0) + SHORTAGE_COST * jnp.maximum(-stock, 0) + ORDER_FEE * orders
        return jnp.where(orders, levels[1], stock), cost

    return jax.lax.scan(simulate_day, levels[1], 10 + 3 * jax.random.normal(key, (DAY_COUNT,)))[1].mean()


@jax.jit
def average_cost(levels):
    return jax.vmap(simulate_cost, (None, 0))(levels, jax.random.split(jax.random.key(1), 1000)).mean()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()

    levels = gd.TrainVar(jnp.array([20.0, 45.0]))
    loss = gd.expectation(lambda levels, key: simulate_cost(levels.value, key), num_samples=32)
    gd.Trainer(loss, levels, optax.adam(optax.cosine_decay_schedule(0.5, args.steps))).fit(steps=args.steps)

    grid = jnp.mgrid[0:16, 15:41].reshape(2, -1).T.astype(float)
    best = grid[jax.lax.map(average_cost, grid).argmin()]
    for method, policy in ("Gradient descent", levels.value), ("Grid search", best):
        print(f"{method}: s = {policy[0]:.1f}, S = {policy[1]:.1f}, at a cost of {average_cost(policy):.3f} a day.")


if __name__ == "__main__":
    main()
