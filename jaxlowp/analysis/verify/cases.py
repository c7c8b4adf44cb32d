"""What `verify` tries on the device, each beside its reference."""

import functools
import itertools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._types import Key
from jaxlowp.analysis.verify import reference
from jaxlowp.backends.kernels.samples import OPERAND_ERROR
from jaxlowp.codec.arrays import decode
from jaxlowp.codec.rounding import DETERMINISTIC, Mode
from jaxlowp.formats import Format
from jaxlowp.formats.names import E8M0
from jaxlowp.ops.convert import encode
from jaxlowp.ops.products.api import dot_general
from jaxlowp.ops.quantize import dequantize, quantize
from jaxlowp.quant.scheme import MX_RULES, PRESETS, Scheme, get_scheme

_CHUNK = 1 << 20
# How far a sum may be off, over the sum of its terms' magnitudes. FP8 units add runs in 14 bits.
_SUM_ERROR, _FP8_SUM_ERROR = 2.0**-19, 2.0**-14
ALL_PATTERNS = range(0, 1 << 32, _CHUNK)
# What was called, on which inputs, what the device gave, and what is right.
Case = tuple[str, np.ndarray, np.ndarray, np.ndarray]


def _with_neighbours(x: np.ndarray) -> np.ndarray:
    x = x.astype(np.float32)
    return np.concatenate([x, *(np.nextafter(x, np.float32(side)) for side in (-np.inf, np.inf))])


def format_cases(fmt: Format) -> Iterator[Case]:
    rng, table = np.random.default_rng(0), reference.values(fmt)
    grid = np.unique(table[np.isfinite(table)])
    grid = np.r_[2 * grid[0] - grid[1], grid, 2 * grid[-1] - grid[-2]]
    edges = np.r_[grid, (grid[1:] + grid[:-1]) / 2, 0, np.inf, np.nan]
    random = rng.integers(1 << 32, size=1 << 14, dtype=np.uint32).view(np.float32)
    x = np.concatenate([_with_neighbours(edges), -edges.astype(np.float32), random])
    codes = np.resize(reference.listed_codes(fmt), len(x))
    # Dividends whose quotients fall on and around the edges, where a wrong last bit shows.
    is_usual = rng.random(len(x)) < 0.9
    scale = np.where(is_usual, rng.lognormal(0, 4, len(x)), rng.choice(random, len(x)))
    scale = scale.astype(np.float32)
    dividend = x * scale
    settings = list(itertools.product(DETERMINISTIC, (False, True)))

    @jax.jit
    def on_device(x: jax.Array, codes: jax.Array, dividend: jax.Array, scale: jax.Array) -> tuple:
        return (
            [encode(x, fmt, rounding=mode, saturate=saturate) for mode, saturate in settings],
            decode(codes, fmt),
            encode(dividend, fmt, scale=scale),
            decode(codes, fmt, scale=scale),
        )

    encoded, decoded, quotients, products = jax.device_get(on_device(x, codes, dividend, scale))
    value_of = functools.partial(reference.decoded, fmt=fmt)
    yield "decode", codes, decoded, value_of(codes)
    yield "encode", x, value_of(encoded[0]), reference.nearest(x, fmt)
    for (mode, saturate), got in zip(settings, encoded, strict=True):
        want = reference.rounded(x, fmt, mode, saturate)
        yield f"encode ({mode}, {saturate=})", x, value_of(got), want
    want = reference.nearest(dividend / scale, fmt)
    yield "encode with scale", np.c_[dividend, scale], value_of(quotients), want
    want = value_of(codes).astype(np.float32) * scale
    yield "decode with scale", np.c_[codes, scale], products, want


def sweep_cases(fmt: Format, advance: Callable[[], None]) -> Iterator[Case]:
    offsets = np.arange(_CHUNK, dtype=np.uint32)
    for start in ALL_PATTERNS:
        x = (offsets + np.uint32(start)).view(np.float32)
        codes = np.asarray(encode(x, fmt))
        yield "encode", x, reference.decoded(codes, fmt), reference.nearest(x, fmt)
        advance()


def rule_cases(scheme: Scheme) -> Iterator[Case]:
    if scheme.scale_format != E8M0:
        return
    rng = np.random.default_rng(0)
    # Blocks in every binade, with maxima on and around each rule's thresholds.
    tops = _with_neighbours(np.array([1, 1.5, 1.75, 1.875, 1.9375, 127 / 64, 255 / 128]))
    tops = np.outer(2.0 ** np.arange(-149, 127), tops).reshape(-1, 1)
    x = (tops * np.c_[np.ones(len(tops)), rng.uniform(-1, 1, (len(tops), 31))]).astype(np.float32)
    x[0], x[-1, 1], x[-2, 1] = 0, np.nan, -np.inf
    variants = [get_scheme(scheme, scale_rule=rule) for rule in MX_RULES]
    results = jax.jit(lambda x: [dequantize(quantize(x, s)) for s in variants])(x)
    for rule, got in zip(MX_RULES, results, strict=True):
        yield f"round trip ({rule})", x, got, reference.mx_round_trip(x, scheme.element, rule)


def matrix_cases(scheme: Scheme, has_kernels: bool) -> Iterator[Case]:
    """Checks a preset on a matrix. For kernels, it has partial tiles and sums of several steps."""
    rng, shape = np.random.default_rng(0), (520, 2176) if has_kernels else (264, 640)
    w, varied = rng.standard_normal((2, *shape), np.float32)
    x = rng.standard_normal((8, shape[1]), np.float32).astype(jnp.bfloat16)
    varied *= 2 ** np.linspace(-60, 60, len(varied), dtype="f4")[:, None]
    varied[128], varied[0, 0], varied[-1, -1] = 0, np.nan, -np.inf
    want = reference.round_trip(varied, scheme)
    # A kernel's code depends on both the axis and the dtype.
    variants = [(0, "bfloat16"), (1, "float32"), (1, "bfloat16"), (0, "float32")]
    for axis, dtype in variants if has_kernels else variants[:2]:
        where, rows, weight = f"({dtype}, axis {axis})", x.astype(dtype), w.astype(dtype)
        key = jax.random.key(0) if dtype == "float32" else None
        run = jax.jit(functools.partial(_on_device, scheme=scheme, axis=axis))
        got, decoded, products = jax.device_get(run(varied, weight, rows, key))
        yield f"round trip (axis {axis})", varied, got, want
        if key is None:
            yield f"round trip {where}", weight, decoded, reference.round_trip(weight, scheme)
        else:
            yield from _stochastic_cases(where, weight, decoded, scheme)
        yield from _product_cases(where, rows, decoded, products, scheme)


def _on_device(
    varied: jax.Array, w: jax.Array, x: jax.Array, key: Key | None, scheme: Scheme, axis: int
) -> tuple:
    def oriented(v: jax.Array) -> jax.Array:
        return v if axis else v.T

    small = quantize(oriented(varied), scheme, axis=axis)
    mode: Mode = "nearest_even" if key is None else "stochastic"
    q = quantize(oriented(w), scheme, axis=axis, rounding=mode, key=key)
    operands = (x, axis), (x[:, : len(w)], 1 - axis), (quantize(x, scheme), axis)
    products = [dot_general(v, q, (((1,), (a,)), ((), ())), None, "f4") for v, a in operands]
    return oriented(dequantize(small)), oriented(dequantize(q, "f4")), products


def _stochastic_cases(where: str, x: np.ndarray, got: np.ndarray, scheme: Scheme) -> Iterator[Case]:
    """Checks that each value rounds to a neighbour, and more often to the nearer one."""
    low, high = reference.round_trip(x, scheme, "down"), reference.round_trip(x, scheme, "up")
    yield f"stochastic rounding {where}", x, got, np.where(got == low, low, high)
    between = low < high
    chance, went_up = ((x - low) / (high - low))[between], (got == high)[between]
    quarter = np.clip(4 * chance, 0, 3).astype(int)
    terms = went_up, chance, chance * (1 - chance)
    count, mean, variance = (np.bincount(quarter, v) for v in terms)
    want = np.where(np.abs(count - mean) <= 6 * np.sqrt(variance), count, mean)
    yield f"roundings up {where} in the quarter step", np.arange(4), count, want


def _product_cases(
    where: str, x: np.ndarray, exact: np.ndarray, products: list[np.ndarray], scheme: Scheme
) -> Iterator[Case]:
    """Checks matmuls against float64 sums. `exact` is the decoded weight in float32."""
    scales_sums = scheme.block == "axis"  # and then the weights are never rounded to bfloat16
    rounded, both = exact.astype(x.dtype), reference.round_trip(x, scheme)
    pairs = {
        "product": (x, exact.T if scales_sums else rounded.T),
        "product across the blocks": (x[:, : len(exact)], rounded),
        "quantized product": (both, exact.T) if scales_sums else (both.astype(x.dtype), rounded.T),
    }
    for (name, operands), got in zip(pairs.items(), products, strict=True):
        a, b = (v.astype(np.float64) for v in operands)
        in_fp8 = name == "quantized product" and scheme == PRESETS["fp8"]
        tolerance = (_FP8_SUM_ERROR if in_fp8 else _SUM_ERROR) * (np.abs(a) @ np.abs(b))
        if x.dtype == np.float32 and jax.default_backend() != "cpu":
            tolerance += OPERAND_ERROR * np.sqrt(a**2 @ b**2)
        places, want = np.moveaxis(np.indices(got.shape), 0, -1), a @ b
        yield f"{name} {where}", places, got, np.where(np.abs(got - want) <= tolerance, got, want)
