import pytest

from crosstrain.backends.base import Span
from crosstrain.timing.kernels import kernel_shares, kind_of

NAMES = {
    "convolution": "aten::convolution_backward Conv2DBackpropFilter sm90_fprop_implicit_gemm",
    "matrix product": "aten::addmm aten::mm _MklMatMul matmul_grad dot_general.3 BatchMatMulV2",
    "normalisation": "aten::native_layer_norm FusedBatchNormGradV3 batch_norm_grad",
    "pooling": "MaxPoolGrad pool2d select-and-scatter.1 reduce-window",
    "optimizer": "ResourceApplyAdam aten::_foreach_mul_ adam",
    "data movement": "aten::cat Transpose GatherV2 copy.4",
    "elementwise and other": "convert.2 aten::relu ReluGrad aten::upsample_bilinear2d Softmax",
}


@pytest.mark.parametrize("kind", NAMES)
def test_each_frameworks_names_find_their_kind(kind):
    assert {name: kind_of(name) for name in NAMES[kind].split()} == dict.fromkeys(
        NAMES[kind].split(), kind
    )


def test_a_nested_kernel_counts_once_and_threads_divide_the_time_that_they_cover():
    spans = [Span("conv", 1, 0, 4), Span("copy", 1, 1, 1), Span("matmul", 2, 2, 4)]
    expected = {"convolution": 0.3, "matrix product": 0.3, "outside kernels": 0.4}
    assert kernel_shares(spans, wall_s=10) == pytest.approx(expected)
    assert kernel_shares([], wall_s=1) == {}
