"""The graders of `qa`."""
