"""PaddlePaddle, in eager mode."""
