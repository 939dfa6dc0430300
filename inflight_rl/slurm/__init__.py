"""A run as a Slurm job: its script, its submission, and its parts on the nodes."""
