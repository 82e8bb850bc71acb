"""Collections of nodes and tensors, keyed by object identity.

GraphSurgeon compares nodes and tensors by name and cannot hash them, so they cannot go into a plain dict or set.
These collections hold a reference to each key, so Python cannot reuse its id for another object.
"""

from collections.abc import Iterable, Iterator, MutableMapping, MutableSet
from typing import Any, TypeVar

K = TypeVar("K")
V = TypeVar("V")


class IdentityMap(MutableMapping[K, V]):
    """A dict whose keys are compared with `is`. It keeps insertion order."""

    def __init__(self, items: Iterable[tuple[K, V]] = ()) -> None:
        self._items = {id(key): (key, value) for key, value in items}

    def __getitem__(self, key: K) -> V:
        return self._items[id(key)][1]

    def __setitem__(self, key: K, value: V) -> None:
        self._items[id(key)] = key, value

    def __delitem__(self, key: K) -> None:
        del self._items[id(key)]

    def __contains__(self, key: object) -> bool:
        return id(key) in self._items

    def __iter__(self) -> Iterator[K]:
        return (key for key, _ in self._items.values())

    def __len__(self) -> int:
        return len(self._items)

    def get(self, key: K, default: Any = None) -> Any:
        """Faster than the inherited one, which raises and catches a KeyError."""
        item = self._items.get(id(key))
        return default if item is None else item[1]

    def rekeyed(self, new_keys: "IdentityMap[K, K]") -> "IdentityMap[K, V]":
        """The same values under other keys. An entry that has no new key is left out."""
        return IdentityMap((new, self._items[at][1]) for at, (_, new) in new_keys._items.items() if at in self._items)


class IdentitySet(MutableSet[K]):
    """A set whose members are compared with `is`. It keeps insertion order."""

    def __init__(self, members: Iterable[K] = ()) -> None:
        self._members = {id(member): member for member in members}

    def __contains__(self, member: object) -> bool:
        return id(member) in self._members

    def __iter__(self) -> Iterator[K]:
        return iter(self._members.values())

    def __len__(self) -> int:
        return len(self._members)

    def add(self, member: K) -> None:
        self._members[id(member)] = member

    def discard(self, member: K) -> None:
        self._members.pop(id(member), None)

    def update(self, members: Iterable[K]) -> None:
        for member in members:
            self._members[id(member)] = member


class ByIdentity:
    """Wraps a node or a tensor, so that it can be part of a larger key such as a tuple."""

    __slots__ = ("target",)

    def __init__(self, target: object) -> None:
        self.target = target

    def __hash__(self) -> int:
        return id(self.target)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ByIdentity) and other.target is self.target
