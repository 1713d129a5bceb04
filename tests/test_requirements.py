import sys

import pytest

from tests.requirements import require_program


def test_installed_program_is_returned():
    assert require_program(sys.executable) == sys.executable


@pytest.mark.parametrize(
    ("ci_variable", "expected_outcome"),
    [("", pytest.skip.Exception), ("true", pytest.fail.Exception)],
)
def test_missing_program_skips_outside_ci_and_fails_in_ci(
    monkeypatch, ci_variable, expected_outcome
):
    monkeypatch.setenv("CI", ci_variable)
    # Catch both, because an uncaught skip would not fail this test.
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match="no-such") as raised:
        require_program("no-such-program")
    assert raised.type is expected_outcome
