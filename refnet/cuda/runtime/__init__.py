"""What is not maths: device arrays, launching, the choice of executor, row and warp helpers."""
