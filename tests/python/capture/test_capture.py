"""All six tensors of every module of awkward models, against the reference."""

import copy
import math

import pytest
import torch
from torch import nn

import dlinspect
from awkward_models import MODELS, Attention, Experts
from reference import Reference, assert_logged
from support import (
    ROBUST_STATS,
    config,
    llama_loss,
    logged,
    mlp,
    steps_in,
    tiny_llama,
    tokens,
    train,
)


def fit(model, end_step, loss_of):
    """Three steps of two micro-batches, with clipping."""
    torch.manual_seed(1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(3):
        for micro_batch in range(2):
            loss_of(model, 2 * step + micro_batch).backward()
        end_step()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
    return [*model.state_dict().values(), torch.get_rng_state()]


def check_against_reference(model, loss_of, tolerance):
    plain, twin = copy.deepcopy(model), copy.deepcopy(model)
    with dlinspect.attach(model, config(stats=ROBUST_STATS)) as inspector:
        watched = fit(model, inspector.step, loss_of)
    assert all(map(torch.equal, watched, fit(plain, lambda: None, loss_of)))
    reference = Reference(twin)
    fit(twin, reference.step, loss_of)
    assert_logged(logged(), reference.expected, ROBUST_STATS, tolerance)


@pytest.mark.parametrize("name", MODELS)
def test_rows_are_right_and_training_is_bit_identical(name):
    model = MODELS[name]()
    check_against_reference(model, lambda m, _: m(torch.randn(4, 5, 6)).square().mean(), 1e-5)


@pytest.mark.parametrize("tied", [False, True])
def test_llama(tied):
    model = tiny_llama(tie_word_embeddings=tied)
    check_against_reference(model, lambda m, seed: llama_loss(m, tokens(seed)), 1e-4)


def test_micro_batches_merge_their_moments_and_a_late_nan_spreads():
    model = nn.Identity()
    with dlinspect.attach(model, config(["activation"])) as inspector:
        for second in ([10.0, 11.0], [10.0, math.nan]):
            model(torch.tensor([0.0, 1.0]))
            model(torch.tensor(second))
            inspector.step()
    values = logged()
    assert values[0, "model", "activation", "std"] == pytest.approx(5.8023, abs=1e-4)
    assert all(math.isnan(values[1, "model", "activation", s]) for s in ("min", "max", "mean"))
    assert values[1, "model", "activation", "nan_count"] == 1


def test_small_gradients_keep_their_digits():
    model = nn.Linear(1, 1)
    with dlinspect.attach(model, config(["gradient"], ["max"])) as inspector:
        (model(torch.ones(1)) * 1.2345678e-30).backward()
        inspector.step()
    assert logged() == {(0, "model", "gradient", "max"): torch.tensor(1.2345678e-30).item()}


@pytest.mark.parametrize("grad_off", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_whatever_enters_the_root_with_gradients_off(grad_off):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.frozen, self.forces = nn.Linear(6, 6), nn.Linear(6, 6)

        def forward(self, x):
            with torch.no_grad():
                x = self.frozen(x)
            with torch.inference_mode(False), torch.enable_grad():
                return self.forces(x.clone())

    model = Model().eval()
    with dlinspect.attach(model, config(["output"], ["numel"])) as inspector:
        with grad_off():
            model(torch.randn(100, 6))
            model.frozen(torch.randn(100, 6))
        train(model, inspector)
    assert list(logged().values()) == [24, 24, 24]


def test_layers_count_when_the_root_is_never_called():
    model = nn.ModuleDict({"net": mlp()})
    with dlinspect.attach(model, config(["output"], ["numel"], r"net\.0")) as inspector:
        train(model["net"], inspector)
    assert logged() == {(0, "model.net.0", "output", "numel"): 40}


def test_a_failed_evaluation_does_not_hide_the_next_step():
    model = mlp()
    with dlinspect.attach(model, config(["output", "dgrad"], ["numel"], "2")) as inspector:
        with pytest.raises(RuntimeError), torch.no_grad():
            model(torch.randn(4, 5))
        train(model, inspector)
    assert list(logged().values()) == [12, 40]


def test_hooks_do_not_pile_up_on_a_returned_parameter():
    class Prompt(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(5))

        def forward(self):
            return self.weight

    model = Prompt()
    with dlinspect.attach(model, config(["gradient"], ["numel"])) as inspector:
        for _ in range(3):
            model().sum().backward()
            model().sum().backward()
            inspector.step()
    assert list(logged().values()) == [10, 10, 10]
    assert not model.weight._backward_hooks


def test_sparse_gradients_lazy_modules_and_parametrizations():
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(2, 2))
    model = nn.Sequential(nn.Embedding(10, 4, sparse=True), nn.LazyLinear(2), normed)
    with dlinspect.attach(model, config(["wgrad"], ["numel", "zeros%"])) as inspector:
        model(torch.tensor([1, 1, 3])).sum().backward()
        inspector.step()
    values = logged()
    assert values[0, "model.0", "wgrad", "zeros%"] == 80
    assert values[0, "model.1", "wgrad", "numel"] == 8
    assert values[0, "model.2.parametrizations.weight.original1", "wgrad", "numel"] == 4


def test_each_statistic_keeps_its_own_schedule():
    sections = {
        "a": config(["output"], ["max"], "0", freq=2)["section"],
        "b": config(["output"], ["max", "std"], "0", freq=5, start_step=1)["section"],
    }
    model = mlp()
    with dlinspect.attach(model, sections) as inspector:
        train(model, inspector, steps=11)
    values = logged()
    assert steps_in(key for key in values if key[3] == "max") == [0, 2, 4, 5, 6, 8, 10]
    assert steps_in(key for key in values if key[3] == "std") == [5, 10]


def test_block_ranges_and_histograms_pool_over_calls():
    model = nn.Identity()
    stats = [{"max_blockwise_dynamic_range": {"block_size": 2}}, "exponent_histogram"]
    with dlinspect.attach(model, config(["output"], stats)) as inspector:
        model(torch.tensor([[1.0, 4.0, 1024.0]]))
        model(torch.tensor([[1.5, 0.0], [8.0, 1.0]]))
        inspector.step()
    assert {key[3]: value for key, value in logged().items()} == {
        "max_blockwise_dynamic_range_block_size_2_dims_1": 3,
        "exponent_histogram[0]": 3,
        "exponent_histogram[2]": 1,
        "exponent_histogram[3]": 1,
        "exponent_histogram[10]": 1,
    }


def test_the_default_config_watches_leaves_and_owners_of_parameters_quietly():
    model = nn.Sequential(nn.Embedding(9, 6), nn.Sequential(Experts()), Attention())
    with dlinspect.attach(model) as inspector:
        model(torch.ones(4, 5, dtype=torch.long)).sum().backward()
        inspector.step()
    layers = {key[1] for key in logged()}
    assert {"model.0", "model.1.0", "model.1.0.up_proj", "model.2.attention"} <= layers
    assert not {"model", "model.1", "model.2"} & layers


def test_layers_that_share_a_leaf_under_autocast_get_their_own_dgrad():
    model = nn.ModuleList(nn.Linear(1, 1, bias=False) for _ in range(2))
    queries = torch.ones(1, 1, requires_grad=True)
    nn.init.constant_(model[0].weight, 2)
    nn.init.constant_(model[1].weight, 64)
    with dlinspect.attach(model, config(["dgrad"], ["max"])) as inspector:
        with torch.autocast("cpu"):
            loss = model[0](queries) + model[1](queries)
        loss.backward()
        inspector.step()
    assert list(logged().values()) == [2, 64]


@pytest.mark.parametrize(
    "transform", [torch.vmap, torch.func.jacrev, lambda f: torch.func.grad(lambda x: f(x).sum())]
)
def test_function_transforms_give_one_warning_and_training_goes_on(transform):
    model, x = nn.Linear(6, 2), torch.randn(2, 3, 6)
    expected = transform(model)(x)
    with (  # noqa: PT031
        pytest.warns(dlinspect.InspectWarning, match="torch.func transform") as warnings,
        dlinspect.attach(model, config()) as inspector,
    ):
        for _ in range(3):
            assert torch.equal(transform(model)(x), expected)
            model(x.clone().requires_grad_()).sum().backward()
            inspector.step()
    assert len(warnings) == 1
    assert steps_in(logged()) == [0, 1, 2]


def test_a_tensor_that_cannot_be_read_gives_a_warning_and_training_goes_on():
    model, freed = nn.Identity(), torch.ones(9)
    freed.untyped_storage().resize_(0)
    with dlinspect.attach(model, config(["output"], ["numel"])) as inspector:
        model(freed)
        model(torch.ones(2))
        with pytest.warns(dlinspect.InspectWarning, match='output of "model" is not logged.*freed'):
            inspector.step()
    assert list(logged().values()) == [2]
