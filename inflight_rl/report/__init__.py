"""`rl report`: one HTML page about one or more runs. Python chooses what is shown, and `assets/` draws it."""
