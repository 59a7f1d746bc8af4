// The very source that nvcc compiles.
#include "cuda/backend.cu"
