"""Quantization that learns from sample inputs."""
