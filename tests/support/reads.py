"""Counts what a rank reads of a checkpoint."""

from contextlib import contextmanager
from unittest import mock

from oslo.checkpoint.reader import Reader


@contextmanager
def counting_reads():
    """Yields a list that gets the number of elements in each slice that the body reads."""
    sizes, open_whole = [], Reader.open

    class Counting:
        def __init__(self, reader, name):
            self.context = open_whole(reader, name)

        def __enter__(self):
            self.stored = self.context.__enter__()
            return self

        def __getitem__(self, index):
            sizes.append(self.stored[index].numel())
            return self.stored[index]

        def __exit__(self, *error):
            return self.context.__exit__(*error)

    with mock.patch.object(Reader, "open", lambda reader, name: Counting(reader, name)):
        yield sizes
