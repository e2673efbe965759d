"""Plumbing that the other folders share. Nothing here knows of layers or of kernels."""
