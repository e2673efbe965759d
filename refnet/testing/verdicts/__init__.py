"""Comparing a result with the reference, explaining a failure, and reporting or exporting it."""
