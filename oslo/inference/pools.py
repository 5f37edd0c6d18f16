"""Who holds each page of the cache, or each slot for states. It has no tensors."""

from collections import OrderedDict


class SlotPool:
    """Places numbered from 1, each with its number of holders and the digests by which others may find its contents.

    A place that nobody holds keeps its contents until its room is needed, the least recently held first.
    """

    def __init__(self, count: int) -> None:
        self.count = count
        self._holders: dict[int, int] = {}
        self._untouched = 1  # this place and those after it have never been taken, and so take no memory on a CPU
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_digest: dict[bytes, int] = {}
        self._digests: dict[int, list[bytes]] = {}

    @property
    def free(self) -> int:
        return self.count - len(self._holders)

    def find(self, digest: bytes) -> int | None:
        return self._by_digest.get(digest)

    def is_held(self, place: int) -> bool:
        return place in self._holders

    def take(self) -> int:
        """A place for new contents, with one holder. One must be free."""
        if self._empty:
            place = self._empty.pop()
        elif self._untouched <= self.count:
            place = self._untouched
            self._untouched += 1
        else:
            place, _ = self._evictable.popitem(last=False)
            self.forget(place)
        self._holders[place] = 1
        return place

    def hold(self, place: int) -> None:
        self._evictable.pop(place, None)
        self._holders[place] = self._holders.get(place, 0) + 1

    def drop(self, place: int) -> None:
        self._holders[place] -= 1
        if self._holders[place]:
            return
        del self._holders[place]
        if place in self._digests:
            self._evictable[place] = None
        else:
            self._empty.append(place)

    def publish(self, place: int, digest: bytes) -> None:
        if digest not in self._by_digest:
            self._by_digest[digest] = place
            self._digests.setdefault(place, []).append(digest)

    def forget(self, place: int) -> None:
        """Nobody finds its contents from now on."""
        for digest in self._digests.pop(place, ()):
            del self._by_digest[digest]
        if place in self._evictable:
            del self._evictable[place]
            self._empty.append(place)
