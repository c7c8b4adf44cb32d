"""What a `Recipe` does to a layer, written out with `fake_quantize` and no transformation."""

import functools

import jax

import jaxlowp as lp


@functools.partial(jax.custom_vjp, nondiff_argnums=(1, 2))
def round_gradient(y, scheme, axis):
    return y


round_gradient.defvjp(
    lambda y, *_: (y, None), lambda scheme, axis, _, g: (lp.fake_quantize(g, scheme, axis=axis),)
)


def dense(weights, activations, gradients):
    """`x @ w`, where each of the three matmuls quantizes both operands along its contraction."""

    def matmul(a, left, b, right):
        return lp.fake_quantize(a, left, axis=1) @ lp.fake_quantize(b, right, axis=0)

    @jax.custom_vjp
    def layer(x, w):
        return matmul(x, activations, w, weights)

    def backward(saved, g):
        x, w = saved
        return matmul(g, gradients, w.T, weights), matmul(x.T, activations, g, gradients)

    layer.defvjp(lambda x, w: (layer(x, w), (x, w)), backward)
    return lambda x, w: layer(x.reshape(-1, len(w)), w).reshape(*x.shape[:-1], -1)
