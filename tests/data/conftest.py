import pytest

from dragon_ms.data import native_loops as native_loops


@pytest.fixture
def forget_native(monkeypatch):
    """A function after which the data path runs its Python twins, until the test ends."""

    def forget():
        monkeypatch.setattr(native_loops, "load_library", lambda: None)
        native_loops.native_function.cache_clear()

    yield forget
    native_loops.native_function.cache_clear()
