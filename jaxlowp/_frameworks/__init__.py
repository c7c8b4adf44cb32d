"""What is particular to Flax NNX, Linen, Haiku or Equinox. None of them is ever imported."""
