"""The scheduler's process: the state machine in `core/`, and what runs it for real. No environment runs here."""
