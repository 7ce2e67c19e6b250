"""Recognises an out-of-memory error by its text, which is all that Ray's tables keep."""

import re

# Libraries that allocate for themselves fail in their own words.
_OUT_OF_GPU_MEMORY = re.compile(
    r"CUDA (error: )?out of memory|(torch|cuda|cupy)[\w.]*\.OutOfMemoryError|OUT_OF_MEMORY"
    r"|cudaErrorMemoryAllocation|_STATUS_(ALLOC_FAILED|NOT_INITIALIZED)|CUDNN_STATUS_INTERNAL_ERROR"
    r"|RESOURCE_EXHAUSTED|ResourceExhaustedError|Failed to allocate memory for requested buffer"
    r"|bad_alloc: CUDA|unable to find an engine|Cuda failure.{0,10}out of memory",
    re.IGNORECASE,
)


def is_out_of_gpu_memory(error_text: str) -> bool:
    return bool(_OUT_OF_GPU_MEMORY.search(error_text))
