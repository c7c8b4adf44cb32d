"""Transformations of functions. Nothing else reads jaxprs."""
