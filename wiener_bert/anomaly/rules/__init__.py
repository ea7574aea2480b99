"""Rules that validate a cell from its text alone, at any fault frequency."""
