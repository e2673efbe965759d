"""From each instruction to a function on NumPy arrays, with a file for each family."""
