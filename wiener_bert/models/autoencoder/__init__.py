"""The Transformer autoencoder."""
