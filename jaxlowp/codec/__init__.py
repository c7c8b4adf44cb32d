"""Conversions between arrays and the codes of small formats, in 32-bit integer arithmetic."""
