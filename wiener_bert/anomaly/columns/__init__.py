"""The columns of a table: their roles, statistics and encodings."""
