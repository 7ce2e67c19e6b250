"""System programs that a test cannot do without."""

import os
import shutil

import pytest


def unavailable(reason):
    """A visible skip on a developer's machine, and a failure in CI."""
    if os.environ.get("CI") == "true":
        pytest.fail(reason, pytrace=False)
    pytest.skip(reason)


def need(program, *, package):
    found = shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin:/sbin")
    return found or unavailable(f"{program} is missing: apt-get install {package}")
