"""Small helpers, with the names, signatures and dtype codes of the ptwm package's `ptwm.utils`."""

from ptwm_hf.codec.nodes.lossy import divide_int, multiply_if_max_below
from ptwm_hf.integrations.patches import multi_process_patcher
from ptwm_hf.utils.packing import pack_features, pack_shape, unpack_features, unpack_shape
from ptwm_hf.utils.tensors import (
    COMPRESSED_DTYPE,
    COMPRESSION_METHOD,
    DType,
    decode_ptwm_tensor,
    get_compressed_tensors_metadata,
    get_dtype_bits,
    is_floating_point,
    raw_to_tensor,
)

__all__ = [
    "COMPRESSED_DTYPE",
    "COMPRESSION_METHOD",
    "DType",
    "decode_ptwm_tensor",
    "divide_int",
    "get_compressed_tensors_metadata",
    "get_dtype_bits",
    "is_floating_point",
    "multi_process_patcher",
    "multiply_if_max_below",
    "pack_features",
    "pack_shape",
    "raw_to_tensor",
    "unpack_features",
    "unpack_shape",
]
