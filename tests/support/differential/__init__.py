"""Random models, each compared with its optimized result on inputs that no probe and no trial has.

`python -m tests.support.differential FIRST LAST` runs a range of seeds.
"""
