"""What `QuantizedArray`'s methods call."""

from jaxlowp.ops.indexing import get_item
from jaxlowp.ops.packing import pack_along, unpack_along
from jaxlowp.ops.products.api import matmul
from jaxlowp.ops.quantize import dequantize
from jaxlowp.ops.updates import At
from jaxlowp.quant.views import transpose

__all__ = ["At", "dequantize", "get_item", "matmul", "pack_along", "transpose", "unpack_along"]
