"""A Paddle model whose float32 section and cast each hold values beyond float16."""

import paddle
from paddle import nn


class Sections(nn.Layer):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow, self.head = (
            nn.Linear(4, 8),
            nn.Linear(4, 8, bias_attr=False),
            nn.Linear(8, 3),
        )

    def forward(self, x):
        with paddle.amp.auto_cast(enable=False):
            wide = self.wide(x * 1e5).tanh()
        narrow = (self.narrow(x).astype("float32") * 32768 * 64 / 1024 / 1024).astype(x.dtype)
        return self.head(wide + narrow)
