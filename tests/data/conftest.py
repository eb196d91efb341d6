import pytest

from dragon_ms.data.megatron import native_calls


@pytest.fixture
def forget_native(monkeypatch):
    """A function after which the data path runs its Python twins, until the test ends."""

    def forget():
        monkeypatch.setattr(native_calls, "load_library", lambda: None)
        native_calls.native_function.cache_clear()

    yield forget
    native_calls.native_function.cache_clear()
