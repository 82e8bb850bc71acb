"""Shapes as expressions in the inputs' sizes, which hold for every input."""
