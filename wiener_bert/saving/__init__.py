"""Serialization: atomic writes, checksums, model cards, bundled code and uploads."""
