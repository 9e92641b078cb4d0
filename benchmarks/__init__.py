"""`make bench`: the product with default settings, beside its alternatives."""
