"""One class a file: options, validation, shapes and initial weights, above both back ends."""
