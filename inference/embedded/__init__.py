"""The embedded server: a continuous-batching engine on transformers, behind the part of vLLM's protocol that we use."""
