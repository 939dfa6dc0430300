"""What a run tells its user: metrics, progress lines and the closing summary."""
