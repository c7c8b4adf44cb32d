"""Low-precision numerics for JAX."""

from jaxlowp.codec.convert import cast, decode, encode, round_to, to_int
from jaxlowp.codec.packing import pack, unpack
from jaxlowp.formats import FloatFormat, get_format

__version__ = "0.1.0"
from jaxlowp.quant.array import QuantizedArray, dequantize
from jaxlowp.quant.quantize import quantize
from jaxlowp.quant.scheme import Scheme, get_scheme
