"""Classes that load and score detectors of older formats. New detectors do not use them."""
