"""What a run folder holds: rollouts, evaluations and how far it has got, for our commands and for other tools."""
