"""Running a launch: its memory, its threads, and the order in which they take turns.

launch.py      checking a launch, and running its grid a few blocks at a time
lanes.py       the registers of many threads, as NumPy arrays
memory.py      the arrays that a kernel can address, and the checks of bounds and alignment
scheduler.py   which threads run next
machine.py     the loop that executes what the scheduler chooses
"""
