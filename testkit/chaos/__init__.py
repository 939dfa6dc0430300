"""A real run under random faults, and the audit of what it leaves. `scripts/chaos.py` is the long version."""
