import pytest
from split_support import Project


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)
