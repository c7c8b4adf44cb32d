import jax
import numpy as np
import pytest
from jax.experimental import pallas as pl
from jax.export import export

import jaxlowp as lp

import oracle
from helpers import MODES, assert_same, jitted, random_floats


def round_trips(x, name, **options):
    def kernel(x_ref, *out_refs):
        for mode, ref in zip(MODES, out_refs, strict=True):
            ref[...] = lp.decode(lp.encode(x_ref[...], name, rounding=mode), name)

    out = [jax.ShapeDtypeStruct(x.shape, np.float32)] * len(MODES)
    return pl.pallas_call(kernel, out, **options)(x)


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fn", oracle.E8M0, "int4"])
def test_the_codec_works_inside_a_kernel(name):
    x = random_floats((32, 128))
    for mode, got in zip(MODES, jitted(round_trips, x, name, interpret=True), strict=True):
        assert_same(got, oracle.rounded(x, name, mode))
    lowered = export(jax.jit(lambda x: round_trips(x, name)), platforms=["tpu"])(x)
    assert "tpu_custom_call" in lowered.mlir_module()
