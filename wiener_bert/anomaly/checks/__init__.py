"""Checks that give each cell of a row a score."""
