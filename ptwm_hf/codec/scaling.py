"""Fixed-point scaling of float tensors."""

import torch


def multiply_if_max_below(
    tensor: torch.Tensor, max_val: float, multiplier: float, dtype: torch.dtype
) -> tuple[torch.Tensor, bool]:
    """`((tensor * multiplier).to(dtype), True)` if every magnitude is below `max_val`, else `(tensor, False)`."""
    if tensor.numel() and not tensor.abs().max().item() < max_val:  # NaN is not below anything
        return tensor, False
    return (tensor * multiplier).to(dtype), True


def divide_int(tensor: torch.Tensor, divisor: float) -> torch.Tensor:
    """Undo `multiply_if_max_below`, in float32."""
    if not divisor:
        raise ValueError("divisor must not be zero")
    return tensor.to(torch.float32) / divisor
