import pytest

from tests.hub import smol_files


@pytest.fixture(scope="session")
def smol_folder():
    return smol_files()["config.json"].parent
