"""All that depends on JAX's internals or on its version."""
