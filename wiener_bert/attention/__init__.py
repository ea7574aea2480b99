"""Attention that compares queries and keys by their Wiener distance."""
