"""Register and deregister an agent's own memory, descriptor by descriptor as NIXL does."""

import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import numpy as np

import gpuferry
from gpuferry.nixl import errors
from gpuferry.nixl.constants import VRAM_SEG
from gpuferry.nixl.descriptors import Table, nixl_mem_t
from gpuferry.nixl.directory import Directory
from gpuferry.nixl.memory import Key, Memory, Place, Registration, arrays_at, keys_of
from gpuferry.nixl.metadata import entry_of
from gpuferry.nixl.rows import with_rows

log = logging.getLogger(__name__)

#: The daemon's default max_parts.
_MOST_PARTS = 65_536
#: When more descriptors than this have to move, they go to two regions. Deregistering a long list
#: one descriptor at a time then moves each only a few times.
_MOST_MOVED = 32


class Registry:
    """Owns a region for each call that has registered memory.

    A finalizer may deregister at any moment and on any thread, even in the middle of this class's
    or the client's code. So the lock is never held during a call to the client, and whatever
    cannot be done on the spot is given to `put_off`, which has another thread do it.
    """

    def __init__(
        self,
        client: gpuferry.Client,
        name: str,
        directory: Directory | None,
        put_off: Callable[[Callable[[], None]], None],
    ) -> None:
        """With no `directory` it serves storage, and then host memory needs no regions."""
        self._client, self._directory, self._put_off = client, directory, put_off
        self.memory = Memory(name)
        #: The number of changes so far.
        self.version = 0
        #: For each descriptor, every time that it is registered, oldest first.
        self._places: dict[Key, list[Place]] = {}
        #: Dicts serve as ordered sets. The second has those that the directory lists.
        self._registrations: dict[Registration, None] = {}
        self._moved_to: dict[Registration, None] = {}
        self._lock, self._changing = threading.RLock(), False
        self._publishing = threading.RLock()

    @contextmanager
    def _change(self) -> Iterator[None]:
        with self._lock:
            self._changing = True
            try:
                yield
            finally:
                self.version += 1
                self._changing = False

    def entries(self) -> list[bytes]:
        """What metadata says of all that is registered."""
        return [entry_of(it) for it in self._registrations.copy() if not it.closed]

    def entries_for(self, kind: nixl_mem_t, table: Table) -> list[bytes]:
        """The same for some descriptors, which must be exactly those that were registered."""
        parts: dict[Registration, list[int]] = {}
        for key in keys_of(kind, table):
            if not (place := self.memory.places.get(key)):
                raise _not_registered(key)
            parts.setdefault(place[0], []).append(place[1])
        return [entry_of(*it) for it in parts.items()]

    def register(self, kind: nixl_mem_t, table: Table, tensors: Sequence[Any] = ()) -> None:
        """Unlike bare addresses, `tensors` let the client notice memory that is freed or moved."""
        keys, made = keys_of(kind, table), list[Registration]()
        try:
            with errors.translated():
                for at in range(0, len(keys), _MOST_PARTS):
                    some = slice(at, at + _MOST_PARTS)
                    made.append(self._new(keys[some], tensors[some]))
        except BaseException:
            for registration in made:
                self._close(registration)
            raise
        with self._change():
            for registration in made:
                self._registrations[registration] = None
                for part, key in registration.keys.items():
                    self._places.setdefault(key, []).append((registration, part))
                    self.memory.put(key, (registration, part))

    def _new(self, keys: Sequence[Key], tensors: Sequence[Any]) -> Registration:
        kind, rows = nixl_mem_t(keys[0][0]), [(*key[2:], key[1]) for key in keys]
        if any(it.data_ptr() != key[2] for it, key in zip(tensors, keys, strict=False)):
            raise errors.nixlInvalidParamError("a tensor has been freed or moved")
        arrays = list(tensors) or arrays_at(kind, np.array(rows))
        made = Registration(None, "", keys)
        made.tensors = tensors
        if self._directory or kind == VRAM_SEG:
            # Rows are bare addresses, so a transfer over them would not notice that a tensor moved.
            has_rows = kind == VRAM_SEG and self._directory and not tensors
            try:
                region = self._client.register(with_rows(arrays, keys) if has_rows else arrays)
            except (gpuferry.InvalidRequest, gpuferry.Unsupported):
                if not tensors:
                    raise
                # NIXL takes any tensor's bytes, and the client only the dtypes that it knows.
                return self._new(keys, ())
            made.region = region
            for number, part in enumerate(region.parts):
                if kind == VRAM_SEG and part.device == "cpu" and part.shape[0]:
                    region.close()
                    wrong = errors.both(errors.nixlBackendError)
                    raise wrong(f"descriptor {number}: it is not a GPU's memory")
            if self._directory:
                made.token = region.share(write=True)
        return made

    def deregister(self, kind: nixl_mem_t, table: Table) -> None:
        """Deregister all of these descriptors, or raise and deregister none."""
        with self._lock:
            if self._changing:
                self._put_off(partial(self.deregister, kind, table))
                return
            with self._change():
                affected = self._take(keys_of(kind, table))
        for registration in affected:
            try:
                self._replace(registration, may_put_off=True)
            except gpuferry.Unsupported:  # A finalizer has interrupted the client.
                self._put_off(partial(self._replace, registration))
            except (gpuferry.Error, TimeoutError) as error:
                self._close(registration)
                raise errors.translate(error) from error

    def _take(self, keys: list[Key]) -> list[Registration]:
        """Remove one place of each key, and return the registrations that have lost any."""
        for key, count in Counter(keys).items():
            if count > len(self._places.get(key, ())):
                raise _not_registered(key)
        # A descriptor may be registered twice. It is taken from the registration that this list
        # covers best, which is the one that the list made, if there is one.
        covered = Counter(it for key in keys for it, _ in self._places[key])
        affected: dict[Registration, None] = {}
        for key in keys:
            places = self._places[key]
            place = max(places, key=lambda at: (covered[at[0]] / len(at[0].keys), covered[at[0]]))
            places.remove(place)
            affected[place[0]] = None
            if places:
                self.memory.put(key, places[-1])
                self._moved_to[places[-1][0]] = None
            else:
                del self._places[key]
                self.memory.remove(key)
        return list(affected)

    def _staying(self, registration: Registration) -> list[int]:
        """Its parts that are still registered."""
        keys = registration.keys.items()
        return [part for part, key in keys if (registration, part) in self._places.get(key, ())]

    def _replace(self, old: Registration, may_put_off: bool = False) -> None:
        """Close a region, after moving whichever of its descriptors stay registered."""
        if old.region and not old.closed:
            if staying := self._staying(old):
                self._move(old, staying, may_put_off)
            self._moved_to.pop(old, None)
            if any(key in self._places for key in old.keys.values()):
                self._publish(may_put_off)
                self._revoke(old)
        with self._change():
            self._registrations.pop(old, None)
            self._moved_to.pop(old, None)
        if old.region:
            self._close(old)

    def _move(self, old: Registration, parts: list[int], may_put_off: bool) -> None:
        halves = parts[: len(parts) // 2], parts[len(parts) // 2 :]
        groups = [*halves] if len(parts) > _MOST_MOVED else [parts]
        while groups:
            group, tensors = groups.pop(), old.tensors
            try:
                new = self._new(
                    [old.keys[it] for it in group], [tensors[it] for it in group] if tensors else ()
                )
            except (gpuferry.Error, TimeoutError, errors.NixlError) as error:
                if may_put_off and isinstance(error, gpuferry.Unsupported):
                    raise
                # Most likely some has been freed already, and is about to be deregistered too.
                if len(group) > 1:
                    groups += group[: len(group) // 2], group[len(group) // 2 :]
                else:
                    log.debug("a descriptor is out of reach from now on: %s", str(error))
                continue
            with self._change():
                self._registrations[new] = self._moved_to[new] = None
                for part, key in new.keys.items():
                    if (old, group[part]) in (places := self._places.get(key, [])):
                        places[places.index((old, group[part]))] = new, part
                        self.memory.put(key, places[-1])
            if len(self._staying(new)) < len(group):  # Some were deregistered meanwhile.
                self._replace(new)

    def _publish(self, may_put_off: bool) -> None:
        # The lock's holder may be waiting for the client, which a finalizer may have interrupted.
        if not self._publishing.acquire(timeout=1 if may_put_off else -1):
            raise gpuferry.Unsupported("the directory is being written")
        try:
            version = None
            while self._directory and version != self.version:
                version = self.version
                self._directory.publish(map(entry_of, self._moved_to.copy()))
        except gpuferry.Unavailable:
            pass  # The client has ended, and so there is nobody to tell.
        finally:
            self._publishing.release()

    def _revoke(self, registration: Registration) -> None:
        """End its transfers. One that succeeded while the region closed would lose its note."""
        if registration.token and isinstance(registration.region, gpuferry.Region):
            with suppress(gpuferry.Error):  # Closing it comes next, and reports any trouble.
                registration.region.revoke(registration.token)

    def _close(self, registration: Registration) -> None:
        region, registration.closed, registration.tensors = registration.region, True, ()
        if isinstance(region, gpuferry.Region):
            with errors.translated():
                region.close()


def _not_registered(key: Key) -> errors.nixlNotFoundError:
    return errors.nixlNotFoundError(f"({key[2]:#x}, {key[3]}, {key[1]}) is not registered")
