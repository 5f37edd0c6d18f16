"""The one test of whether two tensors differ by more than rounding."""

import math

import torch
from torch import Tensor

ROUNDING = 1e-5  # of a few operations in fp32


def difference(found: Tensor, expected: Tensor, least: float = 1e-30, norm: float = math.inf) -> float:
    """|found - expected| / |expected|. Equal infinities do not differ; another shape or a NaN differs infinitely.

    Args:
        least: the smallest divisor, for a tensor that is zero but for rounding.
        norm: the order of both norms. By default each is the largest absolute value.
    """
    if found.shape != expected.shape:
        return math.inf
    if not expected.numel():
        return 0.0
    found, expected = found.detach().double(), expected.detach().double()
    gap = float(torch.linalg.vector_norm((found - expected).masked_fill(found == expected, 0), norm))
    scale = float(torch.linalg.vector_norm(expected.nan_to_num(nan=0, posinf=0, neginf=0), norm))
    return math.inf if math.isnan(gap) else gap / max(scale, least)


def is_close(found: Tensor, expected: Tensor, tolerance: float = ROUNDING) -> bool:
    """Whether the shapes are the same, and no value is off by more than `tolerance` times the largest expected one."""
    return difference(found, expected) <= tolerance
