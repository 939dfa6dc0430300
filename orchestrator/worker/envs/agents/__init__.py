"""Any agent: an OpenAI-compatible endpoint in front of a rollout's policy, and harnesses that are pointed at it."""
