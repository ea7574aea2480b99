"""Convert a pretrained model to a Wiener model that approximates its outputs."""
