import pytest

from tt_ext.teacher.served import pool


@pytest.fixture
def serve(toys, monkeypatch):
    """Starts a stand-in from `support.servers`, on the toy teacher unless another folder is given."""
    monkeypatch.setattr(pool, "FIRST_DELAY", 0.01)
    started = []

    def start(kind, folder=toys.teacher, **options):
        started.append(kind(folder, **options).start())
        return started[-1]

    yield start
    for server in started:
        server.stop()
