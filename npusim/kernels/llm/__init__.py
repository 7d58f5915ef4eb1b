"""The operators of a language model, beside its matmuls and norms."""
