"""Recognises an out-of-memory error by its text, which is all that Ray's tables keep."""

from gputrim.common.out_of_memory import CERTAIN_SIGNS

# Libraries that allocate for themselves fail in vaguer words. A needless rerun costs little.
_LIKELY_SIGNS = (
    "CUBLAS_STATUS_NOT_INITIALIZED",
    "CUDNN_STATUS_NOT_INITIALIZED",
    "CUDNN_STATUS_INTERNAL_ERROR",
    "ResourceExhaustedError",
    "unable to find an engine",
    "No available memory for the cache blocks",
    "less than desired GPU memory utilization",
)


def is_out_of_gpu_memory(error_text: str) -> bool:
    return any(sign in error_text for sign in (*CERTAIN_SIGNS, *_LIKELY_SIGNS))
