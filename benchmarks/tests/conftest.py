from tests.conftest import cache_folder, machine  # noqa: F401
