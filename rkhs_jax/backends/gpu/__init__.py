"""The fused kernel product for NVIDIA GPUs, in XLA and in Pallas."""
