"""The float64 reference, with its rounding errors and its derivatives."""
