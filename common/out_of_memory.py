"""What programs print when they run out of GPU memory."""

# Safe to look for in all of a job's output, even if the job claims to have succeeded.
CERTAIN_SIGNS = (
    "CUDA out of memory",
    "CUDA error: out of memory",
    "torch.OutOfMemoryError",
    "cuda.OutOfMemoryError",
    "cupy.cuda.memory.OutOfMemoryError",
    "CUDA_ERROR_OUT_OF_MEMORY",
    "cudaErrorMemoryAllocation",
    "_STATUS_ALLOC_FAILED",
    "RESOURCE_EXHAUSTED: Out of memory",
    "OOM when allocating tensor",
    "Failed to allocate memory for requested buffer",
    "bad_alloc: CUDA",
    "bad_alloc: out_of_memory",
    "cudaMalloc failed: out of memory",
    "Cuda failure 'out of memory'",
    "Cuda failure 2 'out of memory'",
)
