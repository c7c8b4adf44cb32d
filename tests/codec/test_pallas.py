import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.export import export

import jaxlowp as lp
from jaxlowp.codec.inputs import to_number
from jaxlowp.codec.rounding import NEAREST
from jaxlowp.quant.elements import decoder, encoder
from jaxlowp.quant.leaves import Scaling

import oracle
from helpers import MODES, PRESETS, assert_same, jitted, normal, random_floats


def round_trips(x, name, **options):
    def kernel(x_ref, *out_refs):
        for mode, ref in zip(MODES, out_refs, strict=True):
            scale = jnp.ones(x.shape) if mode == "up" else None
            ref[...] = lp.decode(lp.encode(x_ref[...], name, rounding=mode, scale=scale), name)

    out = [jax.ShapeDtypeStruct(x.shape, np.float32)] * len(MODES)
    return pl.pallas_call(kernel, out, **options)(x)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", oracle.E8M0, "int4"])
@pytest.mark.sampled(1)
def test_the_codec_works_inside_a_kernel(name):
    x = random_floats((32, 128))
    for mode, got in zip(MODES, jitted(round_trips, x, name, interpret=True), strict=True):
        assert_same(got, oracle.rounded(x, name, mode))
    lowered = export(jax.jit(lambda x: round_trips(x, name)), platforms=["tpu"])(x)
    assert "tpu_custom_call" in lowered.mlir_module()


@pytest.mark.slow
@pytest.mark.parametrize("name", PRESETS)
def test_every_presets_elements_work_inside_a_kernel(name):
    scheme = lp.get_scheme(name)

    def call(x, scaling, **options):
        def kernel(x_ref, scaling_refs, codes_ref, values_ref):
            settings = jax.tree.map(lambda r: r[...], scaling_refs), (), scheme, np.dtype("f4")
            codes_ref[...] = codes = encoder(*settings)(to_number(x_ref[...]), NEAREST)
            values_ref[...] = decoder(*settings)(codes)

        out = [jax.ShapeDtypeStruct(x.shape, dtype) for dtype in (np.int32, np.float32)]
        return pl.pallas_call(kernel, out, **options)(x, scaling)

    x = normal(32, 128)
    q = lp.quantize(x, name)
    scales = np.kron(q.scales, np.ones(np.array(x.shape) // q.scales.shape, q.scales.dtype))
    scaling = Scaling(scales, jax.tree.map(lambda s: np.full(x.shape, s), q.tensor_scale))
    codes, values = jitted(call, x, scaling, interpret=True)
    assert_same(codes, q.codes)
    assert_same(values, q)
    assert "tpu_custom_call" in export(jax.jit(call), platforms=["tpu"])(x, scaling).mlir_module()
