"""What can be checked of the TPU's kernels without its compiler."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

import jaxlowp as lp
from jaxlowp.backends.kernels import samples, trial
from jaxlowp.backends.kernels import tpu as kernels
from jaxlowp.backends.tpu import Tpu
from jaxlowp.codec.stochastic import Seed
from jaxlowp.quant.array import abstract
from jaxlowp.quant.request import Request

BF16, F32 = np.dtype(jnp.bfloat16), np.dtype(np.float32)
# With float32 scales and zero points of one byte, the two fill vectors at different lengths.
OFFSETS = lp.Scheme("uint4", 16, zero_point=True)
# Two cores share out the parallel axes of a grid, so tiles that overlap would race.
CORES = next(f.name for f in dataclasses.fields(pltpu.InterpretParams) if "num_cores" in f.name)
CHIP = pltpu.InterpretParams(
    uninitialized_memory="nan",
    out_of_bounds_reads="raise",
    detect_races=True,
    **{CORES: 2},
)


@pytest.mark.parametrize(
    ("name", "scheme", "axis", "contracting"),
    [
        ("quantize", "nvfp4", -1, None),
        ("dequantize", OFFSETS, -2, None),
        ("product", "nvfp4", -2, -2),
        ("product", lp.Scheme("int8", 16), -1, -2),
    ],
    ids=str,
)
@pytest.mark.sampled(1)
def test_in_a_simulation_of_the_chips_memories(
    monkeypatch, capsys, name, scheme, axis, contracting
):
    """The trial's samples, with the tiles shrunk so that there are still several."""
    if name == "quantize" and jax.__version_info__ < (0, 12):
        pytest.skip("this interpreter cannot run `run_scoped` inside a jit")
    monkeypatch.setattr(kernels, "_LENGTH", 256)
    monkeypatch.setattr(kernels, "_WIDTH", 64)
    monkeypatch.setattr(samples, "_LENGTH", 1024)
    monkeypatch.setattr(samples, "_WIDTH", 130)
    weight = samples.WeightSample(lp.get_scheme(scheme), axis, BF16, short_block=True)
    request = jax.tree.structure(Request(weight.scheme, axis, "stochastic", Seed(0, 0)))
    sample, static = {
        "quantize": (samples.Quantizing(weight, request), {}),
        "dequantize": (samples.Dequantizing(weight, BF16), {"dtype": BF16}),
        "product": (
            samples.Multiplying(weight, 13, BF16, contracting, F32),
            {"contracting": contracting, "dtype": F32},
        ),
    }[name]
    kernel = functools.partial(getattr(Tpu(True, CHIP), f"{name}_kernel"), **static)
    with np.errstate(all="ignore"), jax.numpy_rank_promotion("allow"):
        expected = sample.expected(Tpu(False))
        assert trial._difference(jax.jit(kernel)(*expected.args), expected) is None
    assert "RACE" not in capsys.readouterr().out


def vmem_bytes(shape, dtype):
    """A buffer is padded to whole vectors."""
    *_, rows, columns = shape
    return math.ceil(rows * dtype.itemsize / 32) * 32 * math.ceil(columns / 128) * 128


@pytest.mark.parametrize("along_blocks", [True, False])
@pytest.mark.parametrize("dtype", [BF16, F32], ids=str)
@pytest.mark.parametrize(
    "scheme",
    ["mxfp4", "mxfp8", "nvfp4", OFFSETS, lp.Scheme("int8", 128, scale_format="e8m0")],
    ids=str,
)
def test_a_product_stays_under_12_mib_of_vmem(monkeypatch, scheme, dtype, along_blocks):
    def measure(kernel, out, *, in_specs, out_specs, scratch_shapes, **_):
        def call(*args):
            blocks = zip(*map(jax.tree.leaves, ((in_specs, out_specs), (args, out))), strict=True)
            double_buffers = 2 * sum(vmem_bytes(s.block_shape, x.dtype) for s, x in blocks)
            scratch = sum(vmem_bytes(s.shape, np.dtype(s.dtype)) for s in scratch_shapes)
            partial_sum = vmem_bytes(out_specs.block_shape, F32)
            sizes.append(double_buffers + scratch + partial_sum)

        return call

    sizes = []
    monkeypatch.setattr(pl, "pallas_call", measure)
    for length, rows in [(8192, 1024), (8192, 65536), (2040, 65536), (8000, 65536), (256, 65536)]:
        q = abstract((length, 8192), lp.get_scheme(scheme), -2, dtype)
        x = jax.ShapeDtypeStruct((1, rows, length if along_blocks else 8192), dtype)
        jax.eval_shape(lambda x, q: kernels.product(x, q, along_blocks, dtype), x, q)
    assert 8 << 20 < max(sizes) < 12 << 20
