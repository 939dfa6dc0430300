"""From files, command lines and Python mappings to the values of one config."""
