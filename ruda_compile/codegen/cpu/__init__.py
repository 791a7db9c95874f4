"""The vectorised, threaded C++ target."""
