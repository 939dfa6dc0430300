"""Going on from an earlier step: in the same run folder, or in a new one."""
