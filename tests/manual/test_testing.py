"""The two tests that docs/testing.md shows."""

import pytest

from tests.support.manual import example


@pytest.mark.parametrize("test", ["test_it_works", "test_it_can_be_cancelled_anywhere"])
def test_the_pages_tests_pass(test):
    names = {}
    exec(example("testing.md"), names)
    names[test]()
