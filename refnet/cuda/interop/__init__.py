"""Where refnet meets other people's work: other libraries' arrays, and kernels of your own."""
