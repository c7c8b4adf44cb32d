import jax
import numpy as np
import pytest

import jaxlowp as lp

import oracle
from helpers import assert_same, jitted, normal

KEY = jax.random.key(0)


def draw(x, name, key=KEY):
    return lp.round_to(x, name, rounding="stochastic", key=key)


@pytest.mark.parametrize(
    ("name", "value", "low", "high"),
    [
        ("float16", 2.0**-25, 0, 2.0**-24),
        ("bfloat16", 2.0**-135, 0, 2.0**-133),
        ("e4m3", -(2.0**-19), -(2.0**-9), 0),
        ("e2m1", 4.5, 4, 6),
        ("e8m0", 5, 4, 8),
        ("int4", -2.7, -3, -2),
        ("nf4", -0.75, -1, -0.6961928009986877),
    ],
)
def test_each_neighbour_gets_its_share_of_the_random_bits(name, value, low, high):
    x, bits = np.full(1 << 16, value, np.float32), np.arange(1 << 16, dtype=np.uint16)
    y = np.asarray(lp.round_to(x, name, rounding="stochastic", random_bits=bits), np.float64)
    assert set(y) == {low, high}
    assert abs(y.mean() - float(x[0])) <= (high - low) / len(x)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e5m2", oracle.E8M0, "float4_e2m1fn"])
def test_exact_values_stay(name):
    x = oracle.values(name).astype(np.float32)
    for bits in (np.uint32(0), np.uint32(2**32 - 1)):
        assert_same(lp.round_to(x, name, rounding="stochastic", random_bits=bits), x)


def test_bits_are_uniform_and_uncorrelated():
    shape = (512, 2048)
    keys = [KEY, jax.random.key(1), jax.random.fold_in(KEY, 1), jax.random.PRNGKey(1 << 20)]
    for p in (0.5, 0.03):
        x = np.full(shape, p, np.float32)
        first, *others = (np.asarray(draw(x, "int8", key), np.float64) for key in keys)
        limit = 4.5 / np.sqrt(x.size)
        assert abs(first.mean() - p) < limit * np.sqrt(p * (1 - p))
        pairs = [np.roll(first, lag) for lag in (1, 2, 3, 32, 2048, 1 << 16)]
        pairs += [np.roll(other, lag) for other in others for lag in (-1, 0, 1)]
        assert max(abs(np.corrcoef(first.ravel(), y.ravel())[0, 1]) for y in pairs) < limit


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.sampled(1)
def test_sharding_changes_no_bit(make_mesh, kind):
    def both(x):
        return draw(x, "e2m1"), lp.quantize(x, "mxfp4", rounding="stochastic", key=KEY).data

    x, mesh = normal(8, 256), make_mesh(kind)
    want = jitted(both, x)
    for spec in (jax.P("d"), jax.P(None, "d")):
        with jax.set_mesh(mesh):
            got = jitted(both, jax.device_put(x, jax.NamedSharding(mesh, spec)))
        assert_same(got[0], want[0])
        assert_same(got[1], want[1])


def test_shards_of_shard_map_get_different_bits(make_mesh):
    specs = {"in_specs": (jax.P("d"), jax.P()), "out_specs": jax.P("d")}
    mapped = jax.shard_map(lambda x, key: draw(x, "int8", key), mesh=make_mesh(), **specs)
    y = np.asarray(jax.jit(mapped)(np.full((4, 256), 0.5, np.float32), KEY))
    assert len(np.unique(y, axis=0)) == 4
