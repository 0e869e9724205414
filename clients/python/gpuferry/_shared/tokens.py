"""The one thing that the client library reads from a token."""


def is_lease(token: str) -> bool:
    """A lease's REGION, the last field but one, has twenty digits and begins with 2."""
    return token[-46:-44] == ".2" and token[-25:-24] == "."
