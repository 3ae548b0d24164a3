"""Validation, deduplication, batching and streaming of input arrays."""
