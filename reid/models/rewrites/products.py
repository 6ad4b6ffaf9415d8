"""Matrix products that read half-precision inputs on tensor cores and return float32."""

from typing import Any

import torch
from torch import Tensor


def get_accumulation_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


# A custom operator, so that Inductor passes `out_dtype` to cuBLAS unchanged in every supported version.
@torch.library.custom_op("reid::multiply_transposed", mutates_args=())
def _multiply_transposed(left: Tensor, right: Tensor) -> Tensor:
    dtype = get_accumulation_dtype(left)
    with torch.autocast(left.device.type, enabled=False):
        if left.is_cuda and left.dtype != dtype:
            return torch.bmm(left.mT, right, out_dtype=dtype)
        return torch.bmm(left.mT.to(dtype), right.to(dtype))


@_multiply_transposed.register_fake
def _infer_product_shape(left: Tensor, right: Tensor) -> Tensor:
    return left.new_empty((left.shape[0], left.shape[2], right.shape[2]), dtype=get_accumulation_dtype(left))


class CrossProduct(torch.autograd.Function):
    """`left.mT @ right` for (B, N, C) and (B, N, D), as (B, C, D) in at least float32."""

    @staticmethod
    def forward(ctx: Any, left: Tensor, right: Tensor) -> Tensor:
        ctx.save_for_backward(left, right)
        return _multiply_transposed(left, right)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        left, right = ctx.saved_tensors
        gradient = gradient.to(left.dtype)
        return right @ gradient.mT, left @ gradient


class Moments(torch.autograd.Function):
    """The mean (C,) and the covariance (C, C) over the rows of (G, N, C), in at least float32.

    The G groups are multiplied separately and then summed, which gives a GPU enough independent work.
    """

    @staticmethod
    def forward(ctx: Any, rows: Tensor) -> tuple[Tensor, Tensor]:
        row_count = rows.shape[0] * rows.shape[1]
        mean = rows.sum((0, 1), dtype=get_accumulation_dtype(rows)) / row_count
        ctx.save_for_backward(rows, mean)
        return mean, _multiply_transposed(rows, rows).sum(0) / row_count - mean[:, None] * mean

    @staticmethod
    def backward(ctx: Any, mean_gradient: Tensor, covariance_gradient: Tensor) -> Tensor:
        rows, mean = ctx.saved_tensors
        row_count = rows.shape[0] * rows.shape[1]
        # Rounded first, so that the product and the offset below cancel as they do in exact arithmetic.
        weight = ((covariance_gradient + covariance_gradient.T) / row_count).to(rows.dtype)
        offset = mean_gradient / row_count - (weight * mean).sum(1)
        return (rows @ weight + offset).to(rows.dtype)
