"""What each of our processes does alike: starting, logging, waiting, showing signs of life, and stopping."""
