"""The same files and functions as `refnet.cpu`, as kernels that are as fast as we can make them."""
