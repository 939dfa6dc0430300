"""Any agent: an endpoint with OpenAI's and Anthropic's APIs in front of a rollout's policy, and harnesses for it."""
