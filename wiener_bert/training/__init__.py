"""Trainer, for users and for the library's own training."""
