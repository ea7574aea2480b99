"""Argument validation, tensor utilities and random number generation, used by every other layer."""
