"""Transformations of functions, which all interpret their jaxprs."""
