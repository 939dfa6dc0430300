"""A race to a held-out reward: its task, its judge and its arithmetic."""
