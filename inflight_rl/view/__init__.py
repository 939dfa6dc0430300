"""The live view. It only reads the run folder, so it serves `rl train` and `rl status --watch` alike."""
