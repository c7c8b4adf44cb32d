"""Pallas kernels, and their trial. Pallas is slow to import, so only a chosen kernel does so."""
