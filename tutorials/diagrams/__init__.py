"""The course's diagrams. Each function draws one figure."""
