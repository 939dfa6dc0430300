"""The run folder. Whatever appears in it appears whole, and nothing committed is overwritten."""
