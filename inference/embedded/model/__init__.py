"""A transformers model, run on packed tokens over a KV cache."""
