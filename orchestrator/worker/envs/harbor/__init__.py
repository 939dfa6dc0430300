"""Harbor's tasks: an agent works in a sandbox, and the task's tests give the reward."""
