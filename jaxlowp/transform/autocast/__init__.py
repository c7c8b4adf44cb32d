"""`autocast`: matmuls in 16 bits."""
