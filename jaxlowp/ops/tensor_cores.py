"""Products with the bits that an NVIDIA GPU's matrix instructions give, on any device."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxlowp._checks import broadcasts_to, check_choice, check_integer
from jaxlowp._jax.compat import manual_axes, scan, vary
from jaxlowp._types import ArrayLike
from jaxlowp.backends.xla import Xla
from jaxlowp.codec.block_sums import MOST_FRACTION_BITS, Term, as_term, block_sum
from jaxlowp.codec.codes import from_codes, from_native
from jaxlowp.codec.dtypes import is_float
from jaxlowp.codec.inputs import real_array, to_number
from jaxlowp.codec.packing import split_axis
from jaxlowp.codec.rounding import to_float32
from jaxlowp.formats.names import FLOATS, get_format
from jaxlowp.ops.meshes import result_type, with_out_types
from jaxlowp.ops.primitives import dispatch_to_backend

Instruction = tuple[int, int]  # how many products it adds, and in how many fraction bits
_MOST_PRODUCTS = 64  # each is written out in the program
# The field of `Chip` that describes the instruction for operands of each dtype.
INSTRUCTIONS = {
    "float16": "float16",
    "bfloat16": "bfloat16",
    "float32": "tf32",
    "float8_e4m3fn": "fp8",
    "float8_e5m2": "fp8",
}


@dataclasses.dataclass(frozen=True)
class Chip:
    """How a chip's matrix instructions add, for `tensor_core_matmul`.

    Each instruction is a pair `(products, fraction_bits)`, or None if the chip lacks it. It adds
    that many products, up to 64, to the running sum. Each of those terms keeps that many bits, up
    to 28, below the largest exponent among them.

    Attributes:
        name: A label for messages.
        float16: The instruction for float16 operands.
        bfloat16: That for bfloat16.
        tf32: That for float32, which it reads as TF32.
        fp8: That for `float8_e4m3fn` and `float8_e5m2`.
        least_exponent: Terms are never aligned to an exponent below this one, if it is given.

    Examples:
        >>> coarse = lp.Chip("coarse", float16=(4, 3))
        >>> a = jnp.float16([[8, 1.5]])
        >>> lp.tensor_core_matmul(a, jnp.ones((2, 1), "float16"), chip=coarse).item()
        9.0
    """

    name: str
    _: dataclasses.KW_ONLY
    float16: Instruction | None = None
    bfloat16: Instruction | None = None
    tf32: Instruction | None = None
    fp8: Instruction | None = None
    least_exponent: int | None = None

    def __post_init__(self) -> None:
        for mode in dict.fromkeys(INSTRUCTIONS.values()):
            if (pair := getattr(self, mode)) is None:
                continue
            if not isinstance(pair, tuple | list) or len(pair) != 2:
                raise TypeError(f"{mode} must be (products, fraction_bits) or None, not {pair!r}.")
            products = check_integer(f"The products of {mode}", pair[0], 1, _MOST_PRODUCTS)
            bits = check_integer(f"The fraction bits of {mode}", pair[1], 0, MOST_FRACTION_BITS)
            object.__setattr__(self, mode, (products, bits))
        if self.least_exponent is not None:
            check_integer("least_exponent", self.least_exponent, -300, 127)


# As Khattak and Mikaitis measured them. The B200's FP8 results do not fit the model.
_A100 = Chip("a100", float16=(8, 24), bfloat16=(8, 24), tf32=(4, 24), least_exponent=-132)
_B200 = Chip("b200", float16=(16, 25), bfloat16=(16, 25), tf32=(8, 25), least_exponent=-133)
CHIPS = {
    "v100": Chip("v100", float16=(4, 23)),
    "a100": _A100,
    "ada": dataclasses.replace(_A100, name="ada", fp8=(16, 13)),
    "h100": dataclasses.replace(_B200, name="h100", fp8=(32, 13)),
    "b200": _B200,
}


def as_chip(chip: Chip | str) -> Chip:
    """The record of a chip, from itself or from its name in any letter case."""
    return chip if isinstance(chip, Chip) else CHIPS[check_choice("chip", chip, CHIPS)]


def instruction_for(chip: Chip, a: np.dtype, b: np.dtype) -> Instruction:
    """The instruction that multiplies operands of these dtypes, or an error that says why not."""
    mode = INSTRUCTIONS.get(a.name)
    if mode is None or mode != INSTRUCTIONS.get(b.name):
        raise TypeError(
            f"Tensor cores cannot multiply {a} by {b}. Both operands must be float16, bfloat16 or "
            "float32, or each one of float8_e4m3fn and float8_e5m2."
        )
    if (instruction := getattr(chip, mode)) is None:
        known = ", ".join(dtype for dtype, field in INSTRUCTIONS.items() if getattr(chip, field))
        raise ValueError(
            f"No measured instruction of the {chip.name} multiplies {a}. "
            f"It has one for: {known or 'nothing'}."
        )
    return instruction


def tensor_core_matmul(
    a: ArrayLike, b: ArrayLike, c: ArrayLike | None = None, *, chip: Chip | str
) -> jax.Array:
    """`a @ b + c` in float32, with the bits of a chip's matrix instruction, on any device.

    One instruction follows another along the sum, in order, starting from `c`. A vendor's library
    may split the sum differently. Derivatives are those of the plain product.

    No measurement backs these cases. NaN and infinity follow IEEE 754: `0 * inf` and `inf - inf`
    are NaN. A running sum that reaches 2**128 becomes infinity, and a zero one is +0. Float32
    operands are truncated to TF32.

    Args:
        a: Of shape `(..., M, K)`, or a vector. The operands' dtype picks the instruction: float16,
            bfloat16, float32 for TF32, or `float8_e4m3fn` and `float8_e5m2`, which may be mixed.
        b: Of shape `(..., K, N)`, or a vector. Leading axes broadcast, as in `jnp.matmul`.
        c: Where the sum starts, as float32. It broadcasts to the result's shape.
        chip: `"v100"`, `"a100"`, `"ada"`, `"h100"`, `"b200"` or a `Chip`. An instruction that it
            lacks, or that no measurement backs, is an error.

    Examples:
        >>> a = jnp.array([[256.0, 1.0]], jnp.float8_e4m3fn)
        >>> lp.tensor_core_matmul(a, a.T, chip="h100").item()  # not 65537
        65536.0
    """
    chip = as_chip(chip)
    x, y = jnp.asarray(real_array(a, "a")), jnp.asarray(real_array(b, "b"))
    instruction = instruction_for(chip, x.dtype, y.dtype)
    start = jnp.zeros((), jnp.float32) if c is None else jnp.asarray(real_array(c, "c"))
    return _matmul(x, y, start, instruction, chip.least_exponent)


@functools.partial(jax.jit, static_argnums=(3, 4))
def _matmul(
    a: jax.Array, b: jax.Array, c: jax.Array, instruction: Instruction, least: int | None
) -> jax.Array:
    shape = _result_shape(a.shape, b.shape, c.shape)
    # A vector is a matrix with one row or column, which the result then lacks.
    missing = (-2,) * (a.ndim == 1) + (-1,) * (b.ndim == 1)
    if missing:
        c = jnp.expand_dims(jnp.broadcast_to(c, shape), missing)
    a, b = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    rank = len(shape) + len(missing)
    a, b, c = (jnp.expand_dims(x, range(rank - x.ndim)) for x in (a, b, c))
    c = c if is_float(c.dtype) else c.astype(jnp.float32)
    return _product(a, b, c, instruction, least).squeeze(missing)


def _result_shape(a: tuple, b: tuple, c: tuple) -> tuple[int, ...]:
    try:
        operands = [jax.ShapeDtypeStruct(shape, np.float32) for shape in (a, b)]
        shape = jax.eval_shape(_plain, *operands).shape
    except (TypeError, ValueError):
        raise ValueError(f"a of shape {a} and b of shape {b} have no matrix product.") from None
    if not broadcasts_to(c, shape):
        raise ValueError(f"c of shape {c} does not broadcast to the product's, {shape}.")
    return shape


def _plain(a: jax.Array, b: jax.Array) -> jax.Array:
    with jax.numpy_rank_promotion("allow"):
        return a.astype(jnp.float32) @ b.astype(jnp.float32)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4))
def _product(
    a: jax.Array, b: jax.Array, c: jax.Array, instruction: Instruction, least: int | None
) -> jax.Array:
    def impl(backend: Xla, a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
        chain = functools.partial(_chain, backend, instruction, least)
        return with_out_types(chain, result_type(_outer, a, b, c))(a, b, c)

    # As one primitive, its steps are out of the reach of transformations that round floats.
    return dispatch_to_backend(impl, a, b, c)


@functools.partial(_product.defjvp, symbolic_zeros=True)
def _product_jvp(
    instruction: Instruction, least: int | None, primals: tuple, tangents: tuple
) -> tuple[jax.Array, jax.Array]:
    (a, b, _), (da, db, dc) = primals, tangents
    result = _product(*primals, instruction, least)
    # A constant operand adds nothing, even where the other one is infinite.
    parts = [(da, lambda: _plain(da, b)), (db, lambda: _plain(a, db)), (dc, lambda: dc)]
    moving = [part() for d, part in parts if not isinstance(d, jax.custom_derivatives.SymbolicZero)]
    return result, sum((d.astype(jnp.float32) for d in moving), jnp.zeros_like(result))


def _outer(a: jax.Array, b: jax.Array, c: jax.Array) -> jax.Array:
    """A cheap stand-in with the result's shape and sharding, even if the contraction is sharded."""
    a, b, c = (x.astype(jnp.float32) for x in (a, b, c))
    return a.sum(-1, keepdims=True) * b.sum(-2, keepdims=True) + c


def _chain(
    backend: Xla, instruction: Instruction, least: int | None, *operands: jax.Array
) -> jax.Array:
    (a, b, c), (count, fraction_bits) = operands, instruction
    aval = result_type(_outer, a, b, c)
    total = jnp.broadcast_to(to_float32(to_number(c)), aval.shape)
    total = vary(total, manual_axes(a) | manual_axes(b))
    if not a.shape[-1]:
        return total
    columns, rows = _terms(a[..., None], count), _terms(b[..., None, :, :], count)

    def step(total: jax.Array, i: jax.Array) -> tuple[jax.Array, None]:
        # With these slices fused in, a CPU would not vectorize the step and a GPU would split it.
        x, y = jax.tree.map(lambda part: backend.force_to_memory(part[i]), (columns, rows))
        products = [
            Term(*(part[k] for part in x)).times(Term(*(part[k] for part in y)))
            for k in range(count)
        ]
        return block_sum(products, total, fraction_bits, least), None

    return scan(step, total, jnp.arange(columns.exponent.shape[0], dtype=jnp.uint32))[0]


def _terms(x: jax.Array, count: int) -> Term:
    """Splits an operand into terms, with new leading axes for the instruction and its slot."""
    fmt = FLOATS["tf32" if x.dtype == np.float32 else x.dtype.name]
    # Padding or moving narrow floats could rewrite their bits.
    codes = split_axis(jnp.moveaxis(from_native(x), -2, 0), 0, count)
    return as_term(from_codes(codes, get_format(x.dtype)), fmt)
