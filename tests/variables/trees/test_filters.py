import jax.numpy as jnp
import pytest

import gradice as gd


class Model(gd.Module):
    def __init__(self):
        self.weight = gd.TrainVar(jnp.ones(2))
        self.encoder = {"bias": gd.TrainVar(jnp.ones(2))}
        self.tied = self.weight


SELECTORS = {
    "gd.state": lambda model, filter: gd.state(model, filter, ...),
    "State.filter": lambda model, filter: gd.state(model).filter(filter),
    "State.split": lambda model, filter: gd.state(model).split(filter, ...),
    "FlatState.filter": lambda model, filter: gd.state(model).flat_state().filter(filter),
    "subset": lambda model, filter: model.vars().subset(filter),
    "subset(is_not)": lambda model, filter: model.vars().subset(is_not=filter),
    "tensors": lambda model, filter: model.vars().tensors(filter),
}


@pytest.mark.parametrize("select", SELECTORS.values(), ids=SELECTORS)
@pytest.mark.parametrize(
    "filter, close", [("wieght", "weight"), (("weight", "encodr"), "encoder"), ("bias", r"\*\.bias")]
)
def test_a_path_that_selects_nothing_warns_once_at_the_users_line(select, filter, close):
    with pytest.warns(UserWarning, match=f"did you mean '{close}'.* selects nothing") as caught:
        select(Model(), filter)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.filterwarnings("error")
def test_an_empty_result_that_is_no_misspelling_is_quiet():
    model = Model()
    assert not gd.state(model, gd.StateVar) and not gd.State().filter("weight")
    assert not gd.state(model, gd.TrainVar, "encoder")[1]  # the first filter took it
    assert list(gd.state(model, "tied")) == ["weight"]
