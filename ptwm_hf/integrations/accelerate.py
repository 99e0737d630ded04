"""Accelerate finds tied weights by their storage, which a kept weight lacks."""

from collections.abc import Callable

import torch

from ptwm_hf.api.kept import is_compressed
from ptwm_hf.integrations.mechanism import patch
from ptwm_hf.integrations.state import SAVING_KEPT

StorageId = tuple[torch.device, int, int]


@patch("accelerate.utils.modeling", "id_tensor_storage", SAVING_KEPT, everywhere=True)
def storage_id(original: Callable[[torch.Tensor], StorageId], tensor: torch.Tensor) -> StorageId:
    if is_compressed(tensor):
        return tensor.device, tensor.store.token, tensor.store.payload.numel
    return original(tensor)
