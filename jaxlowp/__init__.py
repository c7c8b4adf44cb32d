"""Low-precision numerics for JAX."""

from jaxlowp.analysis import plots
from jaxlowp.analysis.report import compare
from jaxlowp.analysis.verify import verify
from jaxlowp.checkpoint.export import save_pretrained
from jaxlowp.checkpoint.native import load, save
from jaxlowp.checkpoint.pretrained import load_pretrained
from jaxlowp.codec.convert import cast, decode, encode, round_to, to_int
from jaxlowp.codec.minifloat import Minifloat
from jaxlowp.codec.packing import pack, unpack
from jaxlowp.formats import FloatFormat, get_format
from jaxlowp.quant.array import QuantizedArray, dequantize
from jaxlowp.quant.calibration import quantize_calibrated
from jaxlowp.quant.gptq import gptq
from jaxlowp.quant.products import matmul
from jaxlowp.quant.quantize import quantize
from jaxlowp.quant.scheme import Scheme, get_scheme
from jaxlowp.quant.trees import dequantize_tree, fake_quantize, partition_specs, quantize_tree
from jaxlowp.training.dot import quantized_dot_general
from jaxlowp.training.leaves import nonfinite_leaves
from jaxlowp.training.loss_scale import dynamic_loss_scale
from jaxlowp.training.policy import Policy
from jaxlowp.training.state import quantize_state
from jaxlowp.training.step import (
    loss_scale_stats,
    scale_loss,
    scaled_value_and_grad,
    unless_skipped,
)
from jaxlowp.training.updates import apply_updates

__version__ = "0.1.0"
