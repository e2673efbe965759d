"""The device functions that the tuned kernels share: rows, reductions and tiles of matrices."""
