"""Studies of learning, over several seeds."""
