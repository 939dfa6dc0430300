"""`rl check`: a trial of each environment before any training."""
