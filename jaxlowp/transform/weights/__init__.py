"""The transformations that follow weights to their matmuls."""
