"""Statistics in an RKHS: mean embeddings, hypothesis tests, PCA and compression."""
