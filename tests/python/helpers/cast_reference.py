"""The recipes again, block by block in NumPy, with ml_dtypes for the rounding."""

import math

import ml_dtypes
import numpy as np
import torch

TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m1": ml_dtypes.float4_e2m1fn,
}
LARGEST = {"e4m3": 448.0, "e5m2": 57344.0, "e2m1": 6.0}
BLOCK = {"fp8_block_scaling": 128, "mxfp8": 32, "nvfp4": 16}
SIGNS = [1, 1, 1, -1, 1, -1, -1, -1, -1, -1, -1, 1, -1, 1, -1, -1]
HADAMARD = (
    np.diag(SIGNS) @ [[(-1) ** (i & j).bit_count() for j in range(16)] for i in range(16)] / 4
)
f32 = np.float32


def rounded(x, format):
    return np.clip(x, -LARGEST[format], LARGEST[format]).astype(TYPES[format])


def scales_of(amax, recipe, format, rule, margin, tensor_scale):
    """What multiplies a block before rounding, and what multiplies it after."""
    largest = f32(LARGEST[format])
    if recipe == "nvfp4":
        stored = f32(rounded(amax * (tensor_scale * (f32(1) / largest)), "e4m3"))
        with np.errstate(divide="ignore"):
            return min(f32(1) / (stored * (f32(1) / tensor_scale)), np.finfo(f32).max), stored
    if amax == 0:
        return f32(1), f32(1)
    if recipe == "mxfp8":
        exponent = math.ceil(math.log2(amax * (f32(1) / largest)))
        if rule == "floor":
            exponent = math.floor(math.log2(amax)) - math.floor(math.log2(largest))
        return f32(2.0 ** -(exponent + margin)), f32(2.0 ** (exponent + margin))
    scale = largest / amax / f32(2**margin)
    if (rule or ("pow2" if recipe == "fp8_block_scaling" else "exact")) == "pow2":
        scale = f32(2.0 ** math.floor(math.log2(scale)))
    return scale, f32(1) / scale


def mixed(x, matrix):
    """Whole runs of 16 along each row are transformed; a short one at the end is not."""
    whole = x.shape[1] // 16 * 16
    runs = x[:, :whole].reshape(-1, 16).astype(np.float64) @ matrix
    return np.hstack([runs.reshape(len(x), whole), x[:, whole:]]).astype(f32)


class Cast:
    def __init__(
        self,
        x,
        recipe,
        format,
        columnwise=False,
        scale_rule=None,
        tiles=False,
        hadamard=False,
        margin=0,
    ):
        values = x.detach().float().reshape(-1, x.shape[-1]).numpy()
        values = values.T if columnwise else values
        values = mixed(values, HADAMARD) if hadamard else values
        width = BLOCK.get(recipe, values.size)
        height = width if tiles or recipe not in BLOCK else 1
        tensor_scale = f32(448 * 6) / np.abs(values).max() if recipe == "nvfp4" else f32(1)
        decoded, self.scales, self.clipped = np.empty_like(values), [], 0
        for top in range(0, values.shape[0], height):
            for left in range(0, values.shape[1], width):
                place = np.s_[top : top + height, left : left + width]
                amax = np.abs(values[place]).max()
                scale, inverse = scales_of(amax, recipe, format, scale_rule, margin, tensor_scale)
                with np.errstate(over="ignore"):
                    codes = rounded(values[place] * scale, format)
                decoded[place] = codes.astype(f32) * inverse * (f32(1) / tensor_scale)
                multiplier = float(inverse * (f32(1) / tensor_scale))
                self.scales += [multiplier] if amax > 0 else []
                bound = LARGEST[format] * multiplier * (1 + 2**-21)
                self.clipped += int((np.abs(values[place]) > bound).sum()) if multiplier else 0
        self.before, self.after = values.astype(np.float64), decoded.astype(np.float64)
        decoded = mixed(decoded, HADAMARD.T) if hadamard else decoded
        decoded = np.ascontiguousarray(decoded.T if columnwise else decoded)
        self.decoded = torch.from_numpy(decoded).reshape(x.shape)


def cast_stats(*casts):
    before, after = (
        np.hstack([getattr(c, key).ravel() for c in casts]) for key in ("before", "after")
    )
    scales = np.hstack([cast.scales for cast in casts])
    error = np.sum((after - before) ** 2)
    return {
        "underflows%": 100 * np.mean((before != 0) & (after == 0)),
        "overflows%": 100 * sum(cast.clipped for cast in casts) / before.size,
        "mse": error / before.size,
        "sqnr_db": 10 * math.log10(np.sum(before**2) / error) if error else math.inf,
        "scale_inv_min": scales.min(),
        "scale_inv_max": scales.max(),
        "scale_inv_std": scales.std(),
    }


def with_scale(x, scale, format):
    codes = rounded(x.detach().float().numpy() * f32(scale), format)
    return torch.from_numpy(codes.astype(f32) * (f32(1) / f32(scale)))
