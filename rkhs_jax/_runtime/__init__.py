"""Pytrees, status codes, compiled calls, split float64, tracing of user code and progress."""
