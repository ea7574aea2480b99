"""The implementations of the `convert`, `revert`, `export`, `demo` and `detect` commands."""
