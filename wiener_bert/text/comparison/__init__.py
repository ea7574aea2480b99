"""A controlled comparison of Wiener, dot-product and uniform attention."""
