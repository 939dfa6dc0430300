"""The part of vLLM's HTTP protocol that the embedded server speaks."""
