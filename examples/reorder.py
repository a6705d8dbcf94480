"""A shop learns when to reorder, and how much, while the demand for its goods is Poisson. It needs NumPyro.

Each morning the shop may order, which costs a fixed fee and fills its shelf up to a level. It pays for each item that
it holds overnight, and more for each customer that it turns away. Its price is learned too: a higher one earns more
from each sale, and brings fewer customers. The decision to order is a coin and the demand is a count, so neither has a
derivative. `gd.Flip` runs the month a second time, with one decision reversed or one more customer on one day.
"""

import argparse

import jax
import jax.numpy as jnp
import numpyro.distributions as npd
import optax

import gradice as gd

DAYS = 30
ORDER_FEE, UNIT_COST, HOLDING_COST, LOST_SALE_COST = 12.0, 2.0, 0.2, 1.0


class Shop(gd.Module):
    def __init__(self):
        # In logarithms, so that each stays positive and a step changes it by a share.
        self.logs = gd.TrainVar(jnp.log(jnp.array([6.0, 8.0, 4.0, 1.0])))

    def rule(self):
        """The stock below which to order, the level to order up to, the price, and how firmly the first is kept."""
        return jnp.exp(self.logs.value)


def trade(shop, months=64):
    reorder_point, level, price, firmness = shop.rule()

    def day(stock, _):
        order = gd.sample("order", gd.Bernoulli(logits=firmness * (reorder_point - stock)), gd.Flip())
        bought = order * jax.nn.relu(level - stock)
        demand = gd.sample("demand", npd.Poisson(16 * jnp.exp(-price / 4)), gd.Flip())
        sold = jnp.minimum(stock + bought, demand)
        stock = stock + bought - sold
        expenses = ORDER_FEE * order + UNIT_COST * bought + HOLDING_COST * stock + LOST_SALE_COST * (demand - sold)
        gd.cost("loss", (expenses - price * sold) / DAYS)
        return stock, None

    with gd.plate("months", months):
        gd.scan(day, 0.0, length=DAYS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=500)
    args = parser.parse_args()

    shop, loss = Shop(), gd.expectation(trade)

    def report(when):
        reorder_point, level, price, _ = shop.rule()
        profit = -loss(shop, months=2000, key=jax.random.key(0))
        print(
            f"{when}: order below {reorder_point:.1f} items, up to {level:.1f}, and sell at {price:.2f}, "
            f"for a profit of {profit:.2f} a day."
        )

    report("Before")
    gd.Trainer(trade, shop, optax.adam(optax.cosine_decay_schedule(0.05, args.steps))).fit(steps=args.steps)
    report("After")


if __name__ == "__main__":
    main()
