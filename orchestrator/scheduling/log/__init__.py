"""What the scheduler is rebuilt from: the write-ahead log, and the record of its examples."""
