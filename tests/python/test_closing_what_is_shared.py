"""Closing a model leaves alone what a cache, a global or another handle shares with it."""

import functools

import pytest
import torch
from torch import nn

from torcharena import is_released, own, share

TABLES = {}


def from_a_function_cache():
    return functools.cache(lambda: torch.arange(4.0))


def from_a_global():
    return lambda: TABLES.setdefault("positions", torch.arange(4.0))


def from_a_class():
    holder = type("Holder", (), {"table": torch.arange(4.0)})
    return lambda: holder.table


def from_a_cached_pair():
    return functools.cache(lambda: (torch.arange(4.0), torch.ones(4)))


def close_owned(model):
    own(model).close()


def replace_shared(model):
    with share(model) as served:
        served.replace(nn.Identity())


@pytest.mark.parametrize("close", [close_owned, replace_shared])
@pytest.mark.parametrize("as_buffer", [False, True])
@pytest.mark.parametrize(
    "source", [from_a_function_cache, from_a_global, from_a_class, from_a_cached_pair]
)
def test_a_table_that_is_stored_elsewhere_outlives_the_model(source, as_buffer, close):
    def first(table):
        return table[0] if isinstance(table, tuple) else table

    table, model = source(), nn.Sequential(nn.Linear(4, 4))
    model[0].private = torch.ones(4)
    if as_buffer:
        model[0].register_buffer("table", first(table()))
    else:
        model[0].table = table()
    close(model)
    assert is_released(model[0].weight) and is_released(model[0].private)
    assert first(table()).tolist() == [0, 1, 2, 3]


def test_a_table_that_a_variable_holds_outlives_a_shared_model():
    table, model = torch.arange(4.0), nn.Linear(1, 1)
    model.table = table
    replace_shared(model)
    assert table.sum() == 6


@pytest.mark.parametrize("close", [close_owned, replace_shared])
def test_a_cached_layer_with_nothing_to_learn_outlives_the_model(close):
    cache = {"rotary": nn.BatchNorm1d(4, affine=False)}
    model = nn.Sequential(nn.Linear(4, 4), cache["rotary"], nn.BatchNorm1d(4, affine=False))
    close(model)
    assert is_released(model[0].weight) and is_released(model[2].running_var)
    assert cache["rotary"].running_var.sum() == 4


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize("close", [close_owned, replace_shared])
def test_a_cached_table_outlives_a_scripted_model(close):
    table, model = from_a_function_cache(), nn.BatchNorm1d(4)
    model.register_buffer("table", table())
    model = torch.jit.script(model)
    close(model)
    assert is_released(model.weight) and is_released(model.running_var) and table().sum() == 6


def test_a_list_of_a_models_buffers_goes_with_it_but_a_dictionary_may_be_a_cache():
    model = nn.BatchNorm1d(4)
    listed, cache = [model.running_mean], {"table": model.running_var}
    close_owned(model)
    assert is_released(listed[0]) and cache["table"].sum() == 4


TIES = {
    "an attribute": lambda model, weights: setattr(model, "weight", weights[20]),
    "a moved reference": lambda model, weights: setattr(model, "weight", weights.pop(20)),
    "a direct write": lambda model, weights: model._parameters.update(weight=weights.pop(20)),
    "the whole list": lambda model, weights: setattr(model, "others", weights),
}


@pytest.mark.parametrize("tie", TIES.values(), ids=TIES)
def test_a_weight_that_is_tied_between_two_of_many_closings_lives_until_both_have_closed(tie):
    handles = [own(nn.Linear(1, 1)) for _ in range(40)]
    weights, tied = [it.value.weight for it in handles], handles[20].value.weight
    for handle in handles[:10]:
        handle.close()
    assert all(map(is_released, weights[:10]))
    tie(handles[-1].value, weights)
    for handle in handles[10:-1]:
        handle.close()
    assert not is_released(tied)
    handles[-1].close()
    # The list is this function's too, so what is in it stays.
    assert is_released(tied) == (tie is not TIES["the whole list"])


def test_each_of_many_models_takes_its_own_optimizers_state_with_it():
    handles = [own(nn.Linear(1, 1)) for _ in range(40)]
    optimizers = [torch.optim.Adam(it.value.parameters()) for it in handles]
    for index in range(40):
        handles[index].value(torch.ones(1)).backward()
        optimizers[index].step()
    for index in range(40):
        handles[index].close()
        states = [state["exp_avg"] for it in optimizers for state in it.state.values()]
        assert list(map(is_released, states)) == [True] * (2 * index + 2) + [False] * (
            78 - 2 * index
        )
