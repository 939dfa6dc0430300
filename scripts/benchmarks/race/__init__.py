"""The systems that race to a held-out reward."""
