"""`compile`, `Program` and the optimizer. It hands the compiler's plans to the runtime."""
