"""A call's way to a server and back: `policy.py` records it, `routing.py` picks the server, `http.py` sends it."""
