"""What `@triton.autotune` would do to a program's results on a card.

checks.py   running a kernel again, and running its other configs
runs.py     saving and restoring the arrays, and noting which bytes a run uses
"""
