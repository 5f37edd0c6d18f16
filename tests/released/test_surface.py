"""What the user docs of a release show keeps working. surface.txt lists it."""

from unittest import mock

import oslo
from tests.released.surface import facts, released


def test_all_that_was_released_is_still_offered():
    assert not sorted(released() - facts())


def test_a_renamed_argument_would_show():
    def parallelize(net, **layout): ...

    parallelize.__module__ = oslo.parallelize.__module__
    with mock.patch.object(oslo, "parallelize", parallelize):
        assert released() - facts() == {"oslo.parallelize(0: model)", "oslo.parallelize requires (model)"}
