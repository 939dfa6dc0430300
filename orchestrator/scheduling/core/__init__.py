"""Which rollout starts next, and which groups make a step. `scheduler.py` opens with the rules."""
