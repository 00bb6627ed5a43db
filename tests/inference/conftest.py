import pytest
from harness.trained_run import CLASSES, RUN, command, probabilities_in, train


@pytest.fixture(scope="session")
def study(tmp_path_factory):
    """The working directory of a finished study. Tests that use it change nothing in it."""
    folder = tmp_path_factory.mktemp("trained") / "my study"
    train(folder)
    return folder


@pytest.fixture(scope="session")
def predicted_csv(study):
    return command("predict", RUN, "photos/test", "--top", "9", "--csv", cwd=study).stdout


@pytest.fixture(scope="session")
def predicted(predicted_csv):
    """For each test image, in the order of the prepared split."""
    return probabilities_in(predicted_csv, CLASSES)
