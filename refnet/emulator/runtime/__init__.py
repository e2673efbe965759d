"""Running a launch: its memory, its threads, and the order in which they take turns."""
