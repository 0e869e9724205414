"""The one thing that the client library reads from a token."""


def is_lease(token: str) -> bool:
    """A lease's REGION, the last field but one, has twenty digits and begins with 2."""
    # With no address and a REGION of six digits, it is BOOT that begins at that place.
    return token[-46:-44] == ".2" and token[-25:-24] == "." and "." not in token[-44:-25]
