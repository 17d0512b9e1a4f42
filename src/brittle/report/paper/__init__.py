"""A reproduction of the paper, beside its published values and its claims."""
