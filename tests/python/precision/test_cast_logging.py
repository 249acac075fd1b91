"""Statistics of casts, and dumps, under attach."""

from pathlib import Path

import pytest
import torch
from torch import nn

import dlinspect
from cast_reference import Cast, cast_stats, with_scale
from support import llama_loss, logged, mlp, section, steps_in, tiny_llama, tokens, train

OPERANDS = ["activation", "weight", "gradient"]
MEASURES = ["underflows%", "overflows%", "mse", "sqnr_db"]
MEASURES += ["scale_inv_min", "scale_inv_max", "scale_inv_std"]


def run(features, batches, recipe=None, **options):
    layer = nn.Linear(70, 40)
    with dlinspect.attach(layer, {"s": section(**features)}, recipe=recipe, **options) as inspector:
        for step in batches:
            for x, gradient in step:
                layer(x).backward(gradient)
            inspector.step()
    return layer


def batch(rows):
    return tuple(torch.randn(rows, n) * torch.exp(4 * torch.randn(rows, n)) for n in (70, 40))


@pytest.mark.parametrize(
    ("recipe", "prefix", "suffix", "cast"),
    [
        (None, "mxfp8_", "_columnwise", lambda t: ("mxfp8", "e4m3", True)),
        (None, "current_scaling_", "", lambda t: ("fp8_current_scaling", "e4m3")),
        (
            None,
            "fp8_block_scaling_",
            "",
            lambda t: ("fp8_block_scaling", "e4m3", False, None, t == "weight"),
        ),
        (None, "nvfp4_", "", lambda t: ("nvfp4", "e2m1", False, None, t == "weight")),
        ("mxfp8", "", "", lambda t: ("mxfp8", "e4m3")),
        (
            "fp8_current_scaling",
            "mxfp8_",
            "",
            lambda t: ("mxfp8", "e5m2" if t == "gradient" else "e4m3"),
        ),
    ],
)
def test_statistics_pool_the_casts_of_micro_batches(recipe, prefix, suffix, cast):
    feature, spelt = (
        ("LogNvfp4TensorStats", "") if prefix == "nvfp4_" else ("LogFp8TensorStats", prefix)
    )
    batches = [batch(50), batch(3)]
    names = [f"{spelt}{measure}{suffix}" for measure in MEASURES]
    layer = run({feature: {"tensors": OPERANDS, "stats": names}}, [batches], recipe)
    xs, gradients = zip(*batches, strict=True)
    want = {
        (0, "model", tensor, f"{prefix}{measure}{suffix}"): value
        for tensor, parts in zip(OPERANDS, (xs, [layer.weight], gradients), strict=True)
        for measure, value in cast_stats(*(Cast(part, *cast(tensor)) for part in parts)).items()
    }
    assert logged() == pytest.approx(want, rel=1e-9, abs=1e-300)


def test_each_logger_keeps_its_own_schedule_and_shares_the_tensors_line():
    features = {
        "LogTensorStats": {"tensors": "activation", "stats": "max", "freq": 2},
        "LogFp8TensorStats": {"tensors": "activation", "stats": "underflows", "freq": 5},
        "LogNvfp4TensorStats": {"tensors": "activation", "stats": "mse", "start_step": 6},
    }
    with pytest.warns(dlinspect.InspectWarning, match="no recipe is active") as caught:
        run(features, [[batch(2)]] * 7)
    assert len(caught) == 1
    steps = {stat: steps_in([k for k in logged() if k[3] == stat]) for *_, stat in logged()}
    assert steps == {"max": [0, 2, 4, 6], "underflows": [0, 5], "nvfp4_mse": [6]}


@pytest.mark.parametrize("recipe", [None, "fp8_delayed_scaling"])
def test_a_stale_delayed_scale_shows_as_overflows_whether_active_or_simulated(recipe):
    stats = {"tensors": "activation", "freq": 2}
    stats["stats"] = [
        f"fp8_delayed_scaling_{name}" for name in ("overflows%", "scale_inv_max", "mse")
    ]
    x, gradient = torch.rand(9, 70), torch.ones(9, 40)
    run({"LogFp8TensorStats": stats}, [[(x * size, gradient)] for size in (1, 2, 4)], recipe)
    scale = (448 / (2 * x).max()).item()
    got = [logged()[2, "model", "activation", name] for name in stats["stats"]]
    error = (with_scale(4 * x, scale, "e4m3") - 4 * x).double().square().mean().item()
    assert got == pytest.approx([100 * (2 * x > x.max()).double().mean().item(), 1 / scale, error])


def test_what_if_statistics_never_change_training():
    def gradients(settings):
        model = tiny_llama(1).bfloat16()
        with dlinspect.attach(model, settings) as inspector:
            llama_loss(model, tokens(0)).backward()
            inspector.step()
        return [parameter.grad for parameter in model.parameters()] + [torch.get_rng_state()]

    stats = ["mxfp8_mse_columnwise", "delayed_scaling_mse"]
    loggers = section(
        LogFp8TensorStats={"tensors": OPERANDS, "stats": stats},
        LogNvfp4TensorStats={"tensors": OPERANDS, "stats": "mse"},
    )
    assert all(map(torch.equal, gradients({}), gradients({"s": loggers})))
    assert logged()[0, "model.lm_head", "gradient", "nvfp4_mse"] > 0


def test_the_errors_of_gradients_are_logged_without_the_loss_scale():
    def values(loss_scale):
        torch.manual_seed(0)
        model, scaler = mlp(), torch.amp.GradScaler("cpu", loss_scale)
        stats = {"tensors": "gradient", "stats": [f"mxfp8_{name}" for name in MEASURES]}
        with dlinspect.attach(
            model, {"s": section(LogFp8TensorStats=stats)}, scaler=scaler
        ) as inspector:
            scaler.scale(model(torch.randn(4, 6)).square().sum()).backward()
            inspector.step()
        return logged()

    assert values(1024) == pytest.approx(values(1), rel=1e-12)


def test_an_orientation_needs_a_recipe_with_blocks():
    stats = {"s": section(LogFp8TensorStats={"tensors": "weight", "stats": "mse_columnwise"})}
    with pytest.raises(
        dlinspect.ConfigError, match="fp8_current_scaling, which has no orientation"
    ):
        dlinspect.attach(mlp(), stats, recipe="fp8_current_scaling")


def test_dumps_hold_each_micro_batch_and_load_with_weights_only():
    tensors = [*OPERANDS, "output", "wgrad"]
    dumping = {
        "tensors": tensors,
        "high_precision_tensor": True,
        "quantized_tensor": True,
        "freq": 2,
    }
    batches = [batch(5), batch(6)]
    layer = run({"DumpTensors": dumping}, [batches, []], "mxfp8")
    files = Path("dlinspect_runs/tensor_dumps").glob("*/*/*")
    dumps = {
        str(file.relative_to(file.parents[2])): torch.load(file, weights_only=True)
        for file in files
    }
    names = [*tensors, "activation.1", "gradient.1", "output.1"]
    assert set(dumps) == {f"rank_0/iter_000000/model_{name}.pt" for name in names}

    assert torch.equal(
        dumps["rank_0/iter_000000/model_wgrad.pt"].pop("high_precision"), layer.weight.grad
    )
    assert dumps["rank_0/iter_000000/model_wgrad.pt"] == {}
    second = dumps["rank_0/iter_000000/model_gradient.1.pt"]
    assert torch.equal(second["high_precision"], batches[1][1])
    stored = second["quantized"]
    assert (stored.pop("recipe"), stored.pop("format"), stored.pop("format_version")) == (
        "mxfp8",
        "e4m3",
        1,
    )
    assert torch.equal(
        torch.ops.dlinspect.dequantize(**stored), Cast(batches[1][1], "mxfp8", "e4m3").decoded
    )


def test_a_new_run_keeps_the_dumps_of_the_one_before():
    model, runs = nn.Sequential(nn.Linear(6, 2)), []
    model[0].debug_name = "../a b|c"
    settings = {
        "s": section("a b", DumpTensors={"tensors": "weight", "high_precision_tensor": True})
    }
    for _ in range(2):
        with dlinspect.attach(model, settings) as inspector:
            train(model, inspector)
        runs.append(inspector.run_dir)
    name = "tensor_dumps/rank_0/iter_000000/___a_b_c_weight.pt"
    assert (runs[0] / name).is_file()
    assert Path("dlinspect_runs", name).resolve() == runs[1] / name


def test_dumps_that_cannot_be_saved_get_a_warning():
    with pytest.warns(dlinspect.InspectWarning, match="saves nothing for the activation"):
        run({"DumpTensors": {"tensors": "activation", "quantized_tensor": True}}, [])
    model = mlp()
    settings = {"s": section(DumpTensors={"tensors": "output", "high_precision_tensor": True})}
    with dlinspect.attach(model, settings) as inspector:
        (inspector.run_dir / "tensor_dumps").touch()
        with pytest.warns(dlinspect.InspectWarning, match="dump of the output.*Not a directory"):
            train(model, inspector)
