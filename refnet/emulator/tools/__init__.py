"""The sanitizer and the profiler, which observe each access to memory."""
