"""The sanitizer and the profiler, which observe each access to memory.

sanitizer/    data races, and uses of undefined values
profiler.py   memory traffic and operations, by array and by line
"""
