"""The inputs that are hard for an operation: their values, their sizes and their limits."""
