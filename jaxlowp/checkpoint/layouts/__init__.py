"""One module for each library's way of storing quantized weights.

Each has `read(tensors, settings, dtype)`, which takes the tensors of quantized weights out of a
`Tensors`, and returns those weights under the unquantized model's names.
"""
