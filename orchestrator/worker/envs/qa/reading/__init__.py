"""From a file or a data set to rows."""
