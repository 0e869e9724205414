"""Keep other people's text from acting on a terminal or a log."""


def printable(text: str) -> str:
    """The text with line breaks, terminal escapes and direction marks written as escape codes."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)
