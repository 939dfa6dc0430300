"""What both ends of `orchestrator.listen` share, and the end of a member: a server or a host of workers that joins."""
