"""Users' and models' text, on its way to a terminal."""


def printable(text: str) -> str:
    """Control characters but the newline are spelled out, so that a text can't steer the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)
