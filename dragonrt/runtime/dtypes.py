"""Element types, and their names in the kernels."""

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

DType: TypeAlias = np.dtype[Any]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)

GPU_FLOATS = (FLOAT32, FLOAT16, BFLOAT16)
HOST_FLOATS = (*GPU_FLOATS, FLOAT64)
INDICES = (INT32, INT64)

CUDA_NAMES = {FLOAT32: "float", FLOAT16: "Half", BFLOAT16: "BFloat16", INT8: "i8", INT32: "int"}


@functools.cache
def dtype_from_torch(dtype: object) -> DType:
    return np.dtype(str(dtype).removeprefix("torch."))
