"""Quantizes a weight's shards before an `all_gather`, giving the codes of the full weight."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxlowp._types import Key
from jaxlowp.codec.number import SIGN, bits_of, float_of
from jaxlowp.ops.products.forward import checksum, quantize_operand
from jaxlowp.quant import views
from jaxlowp.quant.array import QuantizedArray, assemble, stored_scaling
from jaxlowp.quant.blocks import Blocks
from jaxlowp.quant.recipe import Operand, Role
from jaxlowp.quant.scheme import Scheme

_STATIC = {"static": True}


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Shard:
    """This device's part of a weight, and the arguments of the `all_gather` that joins them."""

    floats: jax.Array
    axis: int = dataclasses.field(metadata=_STATIC)
    axis_name: tuple[str, ...] = dataclasses.field(metadata=_STATIC)
    groups: tuple[tuple[int, ...], ...] | None = dataclasses.field(metadata=_STATIC)

    def holding(self, floats: jax.Array, axis: int) -> "Shard":
        return dataclasses.replace(self, floats=floats, axis=axis)

    def transpose(self, order: Sequence[int]) -> "Shard":
        return self.holding(self.floats.transpose(order), list(order).index(self.axis))

    def checksum(self) -> jax.Array:
        """The checksum of the full weight."""
        return self._stacked(checksum(self.floats)).sum(dtype=jnp.uint32)

    def can_quantize(self, scheme: Scheme, axis: int) -> bool:
        """Whether quantizing shard by shard is exact.

        The shards must split no byte, and a block that spans shards must need only its maximum.
        """
        blocks = Blocks(self.floats.shape, scheme, axis)
        needs_more = scheme.zero_point or scheme.signed_scales or scheme.scale_rule == "mse"
        if scheme.hadamard or (blocks.nominal.get(self.axis, 1) is None and needs_more):
            return False
        return self.floats.shape[self.axis] % blocks.unit(self.axis) == 0

    def quantize(self, operand: Operand, axis: int, key: Key | None) -> QuantizedArray:
        """Quantizes this shard, and gathers the quantized weight."""
        x, scheme, tensor_scale = lax.stop_gradient(self.floats), operand.scheme, None
        if scheme.tensor_scale and self.axis >= x.ndim - 2:
            own = stored_scaling(quantize_operand(x, operand, axis, key, None))
            each = self._stacked(own.tensor_scale)
            tensor_scale = each.max(0) if scheme.tensor_scale == "multiply" else each.min(0)
        shares_blocks = Blocks(x.shape, scheme, axis).nominal.get(self.axis, 1) is None
        padded = jnp.concatenate([x, self._largest(x)], self.axis) if shares_blocks else x
        q = quantize_operand(padded, operand, axis, key, Role("weights", True), tensor_scale)
        q = views.window(q, self.axis, 0, x.shape[self.axis])
        scaling = stored_scaling(q)
        if not shares_blocks:
            scaling = scaling.map_blocks(self._joined)
        if scheme.tensor_scale and tensor_scale is None:
            scaling = scaling._replace(tensor_scale=self._joined(scaling.tensor_scale))
        shape = jax.eval_shape(self._joined, x).shape
        return assemble(self._joined(q.data), scaling, shape, scheme, q.axis, q.dtype)

    def _largest(self, x: jax.Array) -> jax.Array:
        """The largest magnitude along the sharded axis, over all devices.

        It compares bits, since a float `max` can lose a NaN.
        """
        own = (bits_of(x.astype(jnp.float32)) & ~SIGN).max(self.axis, keepdims=True, initial=0)
        return float_of(self._stacked(own).max(0)).astype(x.dtype)

    def _stacked(self, x: jax.Array) -> jax.Array:
        return lax.all_gather(x, self.axis_name, axis_index_groups=self.groups)

    def _joined(self, x: jax.Array) -> jax.Array:
        return lax.all_gather(
            x, self.axis_name, axis_index_groups=self.groups, axis=self.axis, tiled=True
        )
