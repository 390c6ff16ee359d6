"""A double of the CUDA and HIP runtimes, for the tests alone. It is never installed."""
