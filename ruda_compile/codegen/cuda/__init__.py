"""The CUDA C++ target."""
