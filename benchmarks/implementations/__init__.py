"""Implementations for the oracle to judge. `benchmarks.oracle` and the tests both run them."""
