"""Worker processes: they run users' code and call the servers, so the orchestrator's loop does neither."""
