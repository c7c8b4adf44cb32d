import jax
import ml_dtypes
import numpy as np
import pytest

import jaxlowp as lp

from helpers import normal

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="tests the CPU's own loop")


@pytest.mark.parametrize(
    ("scheme", "dtype", "in_one_loop"),
    [
        ("mxfp4", ml_dtypes.bfloat16, True),
        ("nvfp4", np.float32, True),
        ("int4", np.float32, True),
        ("int4", ml_dtypes.bfloat16, False),  # each weight has to be rounded
    ],
)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.sampled(1)
def test_a_vector_times_four_bits(scheme, dtype, in_one_loop, axis):
    w = normal(512, 300) / 2**20
    w[5, 7] = np.nan
    q, x = lp.quantize(w.astype(dtype), scheme, axis=0), normal(1, 1, 512, seed=1)
    stored, numbers = q.T if axis else q, (((2,), (axis,)), ((), ()))
    lowered = jax.jit(lambda x, q: lp.dot_general(x, q, numbers)).lower(x, stored)
    assert ("stablehlo.while" not in lowered.as_text()) == in_one_loop
    compiled = lowered.compile()
    assert compiled.memory_analysis().temp_size_in_bytes < (1.25 if axis else 0.75) * q.size
    for size in (2.0**-90, 1, 2.0**125):  # the last would overflow before the scales
        want = x.astype("f8") * size @ np.asarray(q, "f8")
        got = compiled(x * np.float32(size), stored)
        np.testing.assert_allclose(got, want, rtol=0, atol=2e-6 * np.nanmax(abs(want)))
