"""Transformers models with Wiener attention, and the autoencoder."""
