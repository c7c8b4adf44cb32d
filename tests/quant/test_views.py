import itertools

import jax
import numpy as np
import pytest

import jaxlowp as lp
from jaxlowp.quant import views

from helpers import ASYMMETRIC, normal

SCHEMES = [
    "mxfp4",
    "mxfp6_e2m3",
    "nvfp4",
    "int8",
    ASYMMETRIC,
    lp.Scheme("e4m3", (8, 16)),
    lp.Scheme("int8", "tensor"),
    lp.get_scheme("nvfp4", tensor_scale="divide"),
    lp.Scheme("uint4", (12, 7), zero_point=True),
]
SHAPES = [(6, 16, 40), (96, 40), (6, 640), (2, 3, 16, 40), (6, 4, 4, 5, 8), (1, 6, 16, 40), (3840,)]


def random_move(rng, shape):
    """A function of `views`, its arguments, and the same in NumPy."""
    match rng.integers(4):
        case 0:
            order = tuple(rng.permutation(len(shape)).tolist())
            return views.transposed, (order,), lambda x: x.transpose(order)
        case 1 if np.prod(shape) == 3840:
            new = SHAPES[rng.integers(len(SHAPES))]
            return views.reshaped, (new,), lambda x: x.reshape(new)
        case 2:
            ids = rng.integers(shape[0], size=(2, 2))
            return views.taken, (ids, None), lambda x: x[ids]
    axis = int(rng.integers(len(shape)))
    start = int(rng.integers(shape[axis])) // int(rng.choice([1, 8])) * 8 % shape[axis]
    size = int(rng.integers(1, shape[axis] - start + 1))
    return views.sliced, (axis, start, size), lambda x: x.take(range(start, start + size), axis)


@pytest.mark.parametrize("seed", range(len(SCHEMES)))
@pytest.mark.sampled(1)
def test_a_view_decodes_to_the_same_view_of_the_values(seed):
    rng, scheme, followed = np.random.default_rng(seed), SCHEMES[seed], 0
    x = normal(6, 16, 40) * 2.0 ** rng.integers(-8, 8, (6, 16, 1)).astype("f4")
    for axis in (-1, -2):
        q = lp.quantize(x, scheme, axis=axis)
        want = np.asarray(q)
        for _ in range(5):
            move, arguments, in_numpy = random_move(rng, q.shape)
            if (new := move(q, *arguments)) is not None:
                q, want, followed = new, in_numpy(want), followed + 1
                np.testing.assert_array_equal(np.asarray(q), want)
    assert followed >= 4


@pytest.mark.parametrize("scheme", ["mxfp4", "nvfp4", "int8", "int4"])
@pytest.mark.parametrize(
    ("shape", "axis", "new"),
    [((64, 4, 8), 0, (64, 32)), ((4, 16, 8), 1, (64, 8)), ((8, 96), 1, (8, 4, 24))],
)
@pytest.mark.slow
def test_heads_merge_and_split(scheme, shape, axis, new):
    q = lp.quantize(normal(*shape), scheme, axis=axis)
    merged = jax.jit(lambda q: views.reshaped(q, new))(q)
    np.testing.assert_array_equal(np.asarray(merged), np.asarray(q).reshape(new))


@pytest.mark.parametrize("shape", [(16, 40), (2, 16, 40)])
@pytest.mark.slow
def test_every_order_of_axes_in_oblong_tiles(shape):
    q = lp.quantize(normal(*shape), lp.Scheme("e4m3", (6, 32)))
    for order in itertools.permutations(range(q.ndim)):
        np.testing.assert_array_equal(views.transposed(q, order), np.asarray(q).transpose(order))


@pytest.mark.slow
def test_what_would_cut_a_byte_is_declined():
    q = lp.quantize(normal(4, 64), "mxfp4")
    assert views.sliced(q, 1, 3, 8) is None
    assert views.reshaped(q.T, (256,)) is None
    assert views.sliceable(q.T) is None
