"""The Wiener distance: filter solvers, the metric and the loss."""
