"""Pallas kernels and their trial. Pallas is slow to import, so it is imported on first use."""
