"""The `tuned` preset on the CPU: every layer and its gradient, from Paddle's few quick kernels.

Those are the matrix product, the gathering of rows, and arithmetic on equal shapes. To suit them, a
map is a matrix with a column for each channel, whose rows run over width, height and then examples.
"""
