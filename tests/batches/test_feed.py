"""Feed, which starts runs again for the loader and the drop-ins. Generators stand in for runs."""

import pytest

from support.helpers import in_child
from tokenfeed._run import Feed


class Counter:
    """Starts runs that count up to 9, and notes where each began."""

    def __init__(self, fails_at=None):
        self.starts, self.fails_at = [], fails_at

    def __call__(self, number):
        self.starts.append(number)
        for item in range(number, 10):
            if item == self.fails_at:
                self.fails_at = None
                raise OSError
            yield item


def test_a_run_lasts_until_the_reader_jumps_or_changes_series():
    feed, start = Feed(), Counter()
    asked = [(0, "a"), (1, "a"), (1, "a"), (2, "a"), (7, "a"), (8, "b"), (9, "b")]
    assert [feed.next(number, start, series) for number, series in asked] == [0, 1, 1, 2, 7, 8, 9]
    assert start.starts == [0, 1, 7, 8]
    with pytest.raises(StopIteration):
        feed.next(10, start, "b")


def test_after_an_error_the_same_batch_is_tried_again():
    feed, start = Feed(), Counter(fails_at=1)
    feed.next(0, start)
    with pytest.raises(OSError):  # noqa: PT011
        feed.next(1, start)
    assert (feed.next(1, start), start.starts) == (1, [0, 1])


def test_a_forked_child_starts_its_own_run():
    feed, start = Feed(), Counter()
    feed.next(0, start)

    @in_child
    def child():
        assert (feed.next(1, start), start.starts) == (1, [0, 1])

    child()
    assert (feed.next(1, start), start.starts) == (1, [0])
