import numpy as np
import pytest

import jaxlowp as lp

from helpers import assert_trees_equal


@pytest.mark.parametrize("bits", [*range(1, 9), 10, 12, 15, 16, 19, 32])
@pytest.mark.sampled(4)
def test_rows_are_little_endian_bit_streams(bits):
    for size in (37, 1024):
        codes = np.random.default_rng(bits).integers(1 << 32, size=(3, size), dtype=np.uint32)
        stream = (codes[..., None] >> np.arange(bits) & 1).reshape(3, -1)
        packed = lp.pack(codes, bits)
        assert_trees_equal(packed, np.packbits(stream, -1, bitorder="little"))
        low_bits = (codes & (1 << bits) - 1).astype(
            "u1" if bits <= 8 else "u2" if bits <= 16 else "u4"
        )
        assert_trees_equal(lp.unpack(packed, bits, size), low_bits)


def test_bad_arguments():
    with pytest.raises(ValueError, match="take 3 bytes"):
        lp.unpack(np.zeros(2, np.uint8), 4, 5)
    with pytest.raises(ValueError, match="bits must be from 1 to 32"):
        lp.pack(np.zeros(2, np.uint8), 0)
    with pytest.raises(TypeError, match="integers"):
        lp.pack(np.zeros(2), 4)
