import pytest
from release.projects import unpack


@pytest.fixture(scope="session")
def answers(tmp_path_factory):
    return unpack("answers", tmp_path_factory.mktemp("release"))


@pytest.fixture(scope="session")
def finished(tmp_path_factory):
    """The finished study as the release left it, for reading only."""
    return unpack("finished", tmp_path_factory.mktemp("release"))
