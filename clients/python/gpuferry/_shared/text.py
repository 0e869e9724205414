"""Keep other people's text from acting on a terminal or a log."""


def printable(text: str) -> str:
    """With line breaks, escapes and marks of direction spelt out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
