"""From the text of PTX to a program of instructions, and its control-flow graph."""
