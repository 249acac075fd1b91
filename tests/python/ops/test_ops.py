import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from reference import assert_exact, reference_stats
from support import STATS, opcheck_all

ops = torch.ops.dlinspect

FLOATS = [torch.float32, torch.bfloat16, torch.float16, torch.float64]
FP8 = [
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
    torch.float8_e8m0fnu,
]
INTEGERS = [
    *(torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16, torch.int32, torch.uint32),
    *(torch.int64, torch.uint64),
]


@pytest.mark.parametrize("dtype", FLOATS + FP8 + INTEGERS, ids=str)
def test_every_dtype(dtype):
    signed = dtype.is_signed and dtype != torch.float8_e8m0fnu
    x = torch.randn(70_001) * 30
    assert_exact((x if signed else x.abs()).to(dtype))


@pytest.mark.parametrize("dtype", FP8, ids=str)
def test_every_fp8_code_is_what_pytorch_says(dtype):
    for x in torch.arange(256, dtype=torch.uint8).view(dtype):
        assert_exact(x)


@pytest.mark.parametrize(
    ("scale", "shift"), [(1e30, 0), (1e-30, 0), (1e-41, 0), (1, 1e4), (1e26, -1e30), (0, 0.1)]
)
def test_where_divergence_lives(scale, shift):
    x = (torch.randn(1 << 21, dtype=torch.float64) * scale + shift).float()
    assert_exact(x)
    x[123_456] = 3e38
    assert_exact(x)


def test_sums_are_not_taken_in_the_input_dtype():
    hundreds = torch.full((1000,), 100, dtype=torch.float16)
    assert ops.stats(hundreds, ["l1_norm", "mean"]).tolist() == [100_000, 100]
    assert_exact(torch.full((1 << 24,), 0.1))


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_any_shape_stride_and_value(data):
    sizes = data.draw(st.lists(st.integers(1, 9), max_size=4))
    strides = data.draw(st.lists(st.integers(0, 90), min_size=len(sizes), max_size=len(sizes)))
    generator = torch.Generator().manual_seed(data.draw(st.integers(0, 1000)))
    storage = torch.randn(3000, generator=generator).to(data.draw(st.sampled_from(FLOATS)))
    x = storage.as_strided(sizes, strides, data.draw(st.integers(0, 9)))
    for value in data.draw(st.lists(st.floats(width=32), max_size=3)):
        x[tuple(data.draw(st.integers(0, size - 1)) for size in sizes)] = torch.tensor(value)
    assert_exact(x)


def test_a_negated_view_is_negated():
    assert_exact(torch.randn(9, dtype=torch.complex64).conj().imag)


def test_an_empty_tensor_has_counts_and_norms_of_zero_and_nothing_else():
    values = dict(zip(STATS, ops.stats(torch.empty(3, 0), STATS).tolist(), strict=True))
    defined = {stat: value for stat, value in values.items() if not math.isnan(value)}
    assert defined == dict.fromkeys(["l1_norm", "l2_norm", "nan_count", "inf_count", "numel"], 0)


def test_over_two_to_the_31_elements():
    x = torch.ones(2**31 + 77, dtype=torch.int8)
    x[-1], x[2**31] = -5, 0
    names = ["numel", "min", "l1_norm", "zeros%"]
    assert ops.stats(x, names).tolist() == [len(x), -5, len(x) + 3, 100 / len(x)]


def test_the_same_bits_on_any_number_of_threads_and_with_any_other_statistics():
    x = torch.randn(3_000_017) + 2
    threads = torch.get_num_threads()
    results = set()
    try:
        for count in (1, 2, 3, 8):
            torch.set_num_threads(count)
            results.add(tuple(ops.stats(x, STATS).tolist()))
    finally:
        torch.set_num_threads(threads)
    assert results == {tuple(ops.stats(x, [stat]).item() for stat in STATS)}


def test_a_permuted_tensor_is_not_copied():
    x = torch.randn(64, 32, 128).permute(2, 0, 1)
    with torch.profiler.profile(profile_memory=True) as profile:
        values = ops.stats(x, STATS)
    assert 0 < max(event.cpu_memory_usage for event in profile.events()) < 1000
    assert_exact(x, values)


@pytest.mark.parametrize(("size", "dims"), [(32, 1), (7, 1), (16, 2), (2000, 1)])
def test_block_ranges(size, dims):
    def widest(matrix):
        bands = matrix.split(size if dims == 2 else 1)
        blocks = [block for band in bands for block in band.split(size, dim=1)]
        return max(reference_stats(block)["dynamic_range"] for block in blocks)

    x = (torch.randn(3, 50, 15) * (torch.rand(3, 50, 15) > 0.2)).transpose(1, 2)
    matrix = x.reshape(-1, 50)
    name = f"max_blockwise_dynamic_range_block_size_{size}_dims_{dims}"
    got = ops.stats(x, [name, f"{name}_max_over_orientations"]).tolist()
    assert got == pytest.approx([widest(matrix), max(widest(matrix), widest(matrix.T))], rel=1e-9)


def test_the_histogram_counts_binary_exponents_and_merges():
    x = torch.cat([torch.randn(99_999) * 1e-3, torch.tensor([0, 1e-45, 3e38, math.inf, math.nan])])
    counted = x[x.isfinite() & (x != 0)]
    expected = torch.bincount(counted.double().frexp().exponent - 1 + 149, minlength=277)
    assert torch.equal(ops.exponent_histogram(x), expected)
    state = ops.new_state(["exponent_histogram"])
    for part in x.split(40_000):
        ops.observe(part, state, True)
    assert torch.equal(ops.read_histogram(state), expected)


def test_a_state_pools_tensors_of_any_dtype():
    parts = [torch.randn(500) + 1e3, torch.empty(0), torch.zeros(9).half(), torch.arange(70)]
    state = ops.new_state(STATS)
    for part in parts:
        ops.observe(part, state, False)
    assert_exact(torch.cat([part.double() for part in parts]), ops.read_state(state, STATS))


def test_only_forward_calls_are_ignored_during_a_backward():
    state = ops.new_state(["numel"])

    def hook(gradient):
        ops.observe(torch.ones(100), state, True)
        ops.observe(torch.ones(3), state, False)

    x = torch.ones(1, requires_grad=True)
    x.register_hook(hook)
    x.sum().backward()
    assert ops.read_state(state, ["numel"]).item() == 3


def test_results_stay_outside_autograd():
    assert not ops.stats(torch.ones(2, requires_grad=True), ["max"]).requires_grad


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.stats(torch.ones(1), ["l2norm"]), ValueError, 'did you mean "l2_norm"'),
        (lambda: ops.stats(torch.ones(1, device="meta"), ["avg"]), ValueError, "expected one of"),
        (lambda: ops.stats(torch.ones(1), ["exponent_histogram"]), ValueError, "not one value"),
        (lambda: ops.stats(torch.ones(1) * 1j, ["max"]), TypeError, "view_as_real"),
        (lambda: ops.observe(torch.ones(1), torch.ones(15), True), ValueError, "not a state"),
        (lambda: ops.observe(torch.ones(1), torch.arange(15), True), ValueError, "not a state"),
        (lambda: ops.read_state(ops.new_state(["max"]), ["std"]), ValueError, "not track std"),
        (lambda: ops.read_histogram(ops.new_state(["max"])), ValueError, "not track"),
        (lambda: ops.read_state(ops.new_state(["max"]) + 1, ["max"]), ValueError, "newer"),
    ],
)
def test_bad_arguments_say_what_to_do(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_freed_storage_is_an_error_and_not_a_crash():
    x = torch.ones(1000)
    x.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="freed"):
        ops.stats(x, ["max"])


def test_opcheck():
    assert opcheck_all("cpu") == {"SUCCESS"}
