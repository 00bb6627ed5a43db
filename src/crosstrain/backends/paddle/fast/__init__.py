"""The fast path of `tuned` on a CPU: operations and their gradients, from Paddle's quick kernels.

Those are the matrix product, the gathering of rows, and arithmetic on equal shapes. To suit them, a
map is a matrix with a column for each channel, whose rows run over width, height and then examples.
A graph with any other operation takes the shared path. benchmarks/README.md has its gains.
"""
