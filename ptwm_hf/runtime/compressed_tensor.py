"""Named by pickles of release 0.1.0."""

import torch

from ptwm_hf.tensor.pickling import view_of
from ptwm_hf.tensor.storage import Storage
from ptwm_hf.tensor.view import Geometry


def _rebuild(
    store: Storage,
    geometry: tuple[tuple[int, ...], tuple[int, ...], int, torch.dtype],
    requires_grad: bool,
    is_parameter: bool,
) -> torch.Tensor:
    tensor = view_of(store, Geometry(*geometry), requires_grad, {})
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor
