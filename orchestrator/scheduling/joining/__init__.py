"""The orchestrator's end of `orchestrator.listen`."""
