import pytest

from support.service import config_in


@pytest.fixture(scope="session")
def postgres():
    from support.postgres import Postgres

    with Postgres() as server:
        yield server


@pytest.fixture(params=["sqlite", "postgresql"])
def store_config(request, tmp_path):
    """A configuration with an empty store, once for each kind of database."""
    if request.param == "sqlite":
        return config_in(tmp_path)
    return config_in(tmp_path, store={"url": request.getfixturevalue("postgres").new_database()})
