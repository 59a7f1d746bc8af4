"""Times the CUDA kernels beside PyTorch and a device copy. Run it with `make bench-gpu`."""
