"""Wrap the low-level agent's numbers for lists and transfers in objects that free them."""

from typing import Any


class _Handle:
    """Owns one of an agent's numbers until it is collected, and keeps that agent alive."""

    __slots__ = ("__weakref__", "_agent", "_forgotten", "_handle", "_released")

    def __init__(self, agent: Any, value: int) -> None:
        self._agent, self._handle, self._released = agent, value, False
        self._forgotten: Any = None

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._handle:#x}, released={self._released})"

    def __del__(self) -> None:
        # This cancels nothing: a transfer runs to its end even if its handle is dropped.
        # The finalizer of its owner may run after this one, and must still be able to release it.
        self._forgotten = self._agent._forget(self._handle)


class nixl_prepped_dlist_handle(_Handle):
    """A descriptor list that has been located once, so that transfers can pick from it by index."""

    __slots__ = ()

    def release(self) -> None:
        self._released = True
        self._agent._forget(self._handle)


class nixl_xfer_handle(_Handle):
    """A transfer, which can be posted again and again."""

    __slots__ = ()

    def release(self) -> None:
        """End the handle, cancelling any running transfer. On return, its memory is quiet."""
        if not self._released:
            (self._forgotten or self._agent._request(self._handle)).release()
            self._released = True
