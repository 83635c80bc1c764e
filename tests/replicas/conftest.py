import pytest


@pytest.fixture(scope="module", autouse=True)
def ray_at_normal_priority():
    """Ray lowers its workers' priority, so tests running beside these would starve them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAY_worker_niceness", "0")
        yield
