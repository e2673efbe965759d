"""The same files and functions as `refnet.cpu`, as kernels that are as fast as we can make them.

Read an operation's plain kernel in `refnet.cuda` first. Each file here opens with what is slow in
that one, and with the techniques that answer it.
"""
