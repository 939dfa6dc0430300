"""Continuous batching: which tokens each step computes, and what is sampled from them."""
