"""From the text of PTX to a program of instructions, and its control-flow graph.

syntax.py         the text as functions, variables and statements
parser.py         one kernel of those as a `Program`, with its calls inlined
call_graph.py     whether the calls can be inlined
variables.py      the addresses and initial values of variables
wmma.py           wmma, rewritten as simpler instructions
program.py        `Program` and `Instruction`, and PTX's types and literals
basic_blocks.py   the control-flow graph
source_lines.py   the line of source from which each instruction came
"""
