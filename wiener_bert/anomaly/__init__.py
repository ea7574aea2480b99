"""Anomaly detection for tables, images and texts."""
