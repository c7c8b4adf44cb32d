"""Optax transformations and helpers for training in low precision."""
