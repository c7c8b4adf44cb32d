"""Products with quantized operands: the public calls, their primitive, and quantized training."""
