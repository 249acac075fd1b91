"""Views that have no plain strides, and gradients that are no plain tensors, stop no run."""

import warnings

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

import dlinspect
from awkward_models import MODELS
from support import config, logged, mlp


@pytest.mark.parametrize("layout", [torch.jagged, torch.strided], ids=str)
def test_a_view_of_a_nested_tensor(layout):
    first, layer = nn.Linear(6, 6), nn.Linear(6, 2)
    nested = torch.nested.nested_tensor([torch.randn(2, 6), torch.randn(3, 6)], layout=layout)
    with dlinspect.attach(layer, config(["dgrad"], ["l2_norm"])) as inspector:
        layer(first(nested).unbind()[1]).sum().backward()
        inspector.step()
    expected = layer.weight.sum(0).expand(3, 6).norm().item()
    assert list(logged().values()) == [pytest.approx(expected)]


def test_a_trace_with_symbolic_shapes():
    model, x = mlp(), torch.randn(2, 5, 6)
    parameters = dict(model.named_parameters())

    def call(parameters, x):
        return torch.func.functional_call(model, parameters, x)

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", dlinspect.InspectWarning)
        with dlinspect.attach(model, config(["gradient", "dgrad"], ["max"])):
            traced = make_fx(call, tracing_mode="symbolic")(parameters, x)
    assert torch.equal(traced(parameters, x), model(x))


@pytest.mark.parametrize("name", ["in-place activation", "partial view written in place"])
def test_batched_gradients_are_refused(name):
    model, x = MODELS[name](), torch.randn(2, 5, 6)
    expected = torch.autograd.functional.jacobian(model, x, vectorize=True)
    with warnings.catch_warnings(record=True) as given:
        warnings.simplefilter("always")
        with dlinspect.attach(model, config(["gradient", "dgrad"], ["max"])) as inspector:
            got = torch.autograd.functional.jacobian(model, x, vectorize=True)
            inspector.step()
    assert any("is not logged" in str(warning.message) for warning in given)
    assert torch.equal(got, expected)


def test_compiled_autograd_traces_the_share_of_a_view_written_in_place():
    model, x = mlp(), torch.randn(2, 5, 6)
    settings = config(["dgrad"], ["l2_norm"], r"model\.1")
    with dlinspect.attach(model, settings, "eager") as inspector:
        model(x).square().sum().backward()
        inspector.step()
    torch.compiler.reset()
    patch = {"compiled_autograd": True, "compiled_autograd_kwargs_override": {"fullgraph": True}}
    with (
        torch._dynamo.config.patch(patch),
        dlinspect.attach(model, settings, "compiled") as inspector,
    ):
        torch.compile(lambda loss: loss.backward(), backend="eager")(model(x).square().sum())
        inspector.step()
    assert logged("compiled") == pytest.approx(logged("eager"))
