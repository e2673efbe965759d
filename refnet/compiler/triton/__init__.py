"""From a Triton kernel to PTX, with no GPU.

patches.py     the table of all that refnet replaces in Triton, and the replacements
driver.py      the class through which Triton asks about a device, here one that is not a GPU
arguments.py   checking the arguments of a launch, and matching them to the PTX's parameters
autotuning.py  choosing a config without timing any, and calling the autotuner's hooks
resources.py   the registers and stack that a kernel needs
"""
