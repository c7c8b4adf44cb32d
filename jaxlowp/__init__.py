"""Low-precision numerics for JAX."""

from jaxlowp._warnings import JaxlowpWarning
from jaxlowp.analysis import plots
from jaxlowp.analysis.audit import audit
from jaxlowp.analysis.blame import blame
from jaxlowp.analysis.report import compare
from jaxlowp.analysis.uses import explain
from jaxlowp.analysis.verify import verify
from jaxlowp.calibration.budget import choose_schemes
from jaxlowp.calibration.gptq import gptq
from jaxlowp.calibration.model import quantize_calibrated
from jaxlowp.calibration.sensitivity import sensitivity
from jaxlowp.checkpoint import jax_export as _jax_export
from jaxlowp.checkpoint.export import save_pretrained
from jaxlowp.checkpoint.native import load, save
from jaxlowp.checkpoint.pretrained import load_pretrained
from jaxlowp.codec.arrays import decode, to_int
from jaxlowp.codec.minifloat import Minifloat
from jaxlowp.formats import FloatFormat, TableFormat, fixed_point, posit
from jaxlowp.formats.names import get_format
from jaxlowp.ops.convert import cast, encode, round_to
from jaxlowp.ops.packing import pack, unpack
from jaxlowp.ops.products.api import dot_general, matmul
from jaxlowp.ops.quantize import dequantize, quantize
from jaxlowp.ops.specs import partition_specs
from jaxlowp.ops.tensor_cores import Chip, tensor_core_matmul
from jaxlowp.ops.trees import dequantize_tree, fake_quantize, quantize_tree
from jaxlowp.program.selection import full_precision
from jaxlowp.quant.array import QuantizedArray
from jaxlowp.quant.recipe import Recipe
from jaxlowp.quant.scheme import Scheme, get_scheme
from jaxlowp.training.dot import quantized_dot_general
from jaxlowp.training.finite import nonfinite_leaves
from jaxlowp.training.loss_scale import LossScaleState as _LossScaleState
from jaxlowp.training.loss_scale import dynamic_loss_scale
from jaxlowp.training.policy import Policy
from jaxlowp.training.state import QuantizedState as _QuantizedState
from jaxlowp.training.state import quantize_state
from jaxlowp.training.step import LossScaleStats as _LossScaleStats
from jaxlowp.training.step import (
    loss_scale_stats,
    scale_loss,
    scaled_value_and_grad,
    share_loss_scale,
    unless_skipped,
)
from jaxlowp.training.trainer import scaled_training
from jaxlowp.training.updates import StochasticUpdatesState as _StochasticUpdatesState
from jaxlowp.training.updates import apply_updates, stochastic_updates
from jaxlowp.transform.autocast.api import autocast
from jaxlowp.transform.simulate.api import simulate
from jaxlowp.transform.weights.api import quantize_model, quantized
from jaxlowp.transform.weights.quantization_aware import quantization_aware

_jax_export.register(_LossScaleState, _LossScaleStats, _QuantizedState, _StochasticUpdatesState)

__version__ = "0.1.0"

__all__ = [
    "Chip",
    "FloatFormat",
    "JaxlowpWarning",
    "Minifloat",
    "Policy",
    "QuantizedArray",
    "Recipe",
    "Scheme",
    "TableFormat",
    "apply_updates",
    "audit",
    "autocast",
    "blame",
    "cast",
    "choose_schemes",
    "compare",
    "decode",
    "dequantize",
    "dequantize_tree",
    "dot_general",
    "dynamic_loss_scale",
    "encode",
    "explain",
    "fake_quantize",
    "fixed_point",
    "full_precision",
    "get_format",
    "get_scheme",
    "gptq",
    "load",
    "load_pretrained",
    "loss_scale_stats",
    "matmul",
    "nonfinite_leaves",
    "pack",
    "partition_specs",
    "plots",
    "posit",
    "quantization_aware",
    "quantize",
    "quantize_calibrated",
    "quantize_model",
    "quantize_state",
    "quantize_tree",
    "quantized",
    "quantized_dot_general",
    "round_to",
    "save",
    "save_pretrained",
    "scale_loss",
    "scaled_training",
    "scaled_value_and_grad",
    "sensitivity",
    "share_loss_scale",
    "simulate",
    "stochastic_updates",
    "tensor_core_matmul",
    "to_int",
    "unless_skipped",
    "unpack",
    "verify",
]
