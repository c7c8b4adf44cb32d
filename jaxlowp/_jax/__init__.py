"""What differs between versions of JAX, and helpers that read jaxprs and lowering contexts."""
