"""What a run starts, and where: on this host, or in a Slurm job."""
