"""Block-scaled quantization of arrays and trees."""
