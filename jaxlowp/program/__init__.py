"""Reads a traced function, and never rewrites it."""
