"""JAX's primitives, grouped by what they do to values. Some exist only in some versions."""

IDENTITIES = {"copy", "device_put", "mesh_cast", "pvary", "reshard", "sharding_constraint"}
IDENTITIES |= {"name", "CheckpointName", "CheckpointNameFwd", "stop_gradient"}

RESHAPES = {"reshape", "squeeze", "transpose"}
SLICES = {"slice", "dynamic_slice", "split", "unstack"}
# The results of these hold all the values of their operands, and no others.
REARRANGING = IDENTITIES | RESHAPES | {"rev", "broadcast_in_dim", "tile"}
REARRANGING |= {"concatenate", "stack", "optimization_barrier", "layout_constraint"}
REARRANGING |= {"all_gather", "all_gather_invariant", "all_to_all", "ppermute", "pbroadcast"}
REARRANGING |= {"all_gather_reduced", "broadcast_to", "relayout", "stage"}

# The results of these hold some of those values, or zeros.
SELECTING = SLICES | {"dynamic_update_slice", "pad", "gather"}
SELECTING |= {"scatter", "select_n", "select_and_gather_add", "real", "imag", "complex"}
SELECTING |= {"max", "min", "clamp", "sort", "top_k", "approx_top_k", "cummax", "cummin"}
SELECTING |= {"reduce_max", "reduce_min", "reduce_window_max", "reduce_window_min", "pmax", "pmin"}
SELECTING |= {"scatter-max", "scatter-min", "zeros_like"}

ELEMENTWISE = {"add", "add_any", "sub", "mul", "div", "rem", "neg", "abs", "sign", "conj"}
ELEMENTWISE |= {"floor", "ceil", "round", "square", "integer_pow", "pow", "sqrt", "rsqrt", "cbrt"}
ELEMENTWISE |= {"exp", "exp2", "expm1", "log", "log2", "log1p", "logistic", "one_minus_square"}
ELEMENTWISE |= {"sin", "cos", "tan", "asin", "acos", "atan", "atan2"}
ELEMENTWISE |= {"sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "erfc", "erf_inv"}
ELEMENTWISE |= {"lgamma", "digamma", "polygamma", "zeta", "igamma", "igammac", "igamma_grad_a"}
ELEMENTWISE |= {"bessel_i0e", "bessel_i1e", "regularized_incomplete_beta", "polynomial"}
ELEMENTWISE |= {"sinpi", "cospi", "tanpi", "asinpi", "acospi", "atanpi", "atan2pi"}
ELEMENTWISE |= {"exp2m1", "log2p1", "fma", "fmuladd"}

PRODUCTS = {"dot_general", "ragged_dot_general", "conv_general_dilated"}
SUMS = {"reduce_sum", "cumsum", "reduce_window_sum"}
# Sums whose order the data or the devices decide.
UNORDERED_SUMS = {"scatter-add", "scatter-sub", "unreduced_psum"}
UNORDERED_SUMS |= {"select_and_scatter_add", "psum", "psum2", "psum_invariant", "reduce_scatter"}
