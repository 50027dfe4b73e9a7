"""Comparing today's results with the release's. Today's may have further keys."""

import pytest


def assert_holds(found, expected, tolerance=1e-5, where="the result"):
    __tracebackhide__ = isinstance(expected, dict | list)
    if isinstance(expected, dict):
        for key, value in expected.items():
            assert key in found, f"{where} has lost {key}"
            assert_holds(found[key], value, tolerance, f"{where}[{key!r}]")
    elif isinstance(expected, list):
        assert len(found) == len(expected), where
        for index, value in enumerate(expected):
            assert_holds(found[index], value, tolerance, f"{where}[{index}]")
    elif isinstance(expected, float):
        assert found == pytest.approx(expected, abs=tolerance, rel=0), where
    else:
        assert found == expected, where
