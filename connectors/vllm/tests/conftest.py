from contextlib import ExitStack

import pytest
from servers import FaultProxy, RedisServer

from kvrelay_vllm.settings import read_settings
from kvrelay_vllm.store import Store


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_redis(tmp_path, cleanup):
    def start(*config, **options):
        server = RedisServer(tmp_path, *config, **options)
        cleanup.callback(server.stop)
        return server

    return start


@pytest.fixture
def server(start_redis):
    return start_redis()


@pytest.fixture
def proxy(server, cleanup):
    proxy = FaultProxy(server.port)
    cleanup.callback(proxy.stop)
    return proxy


@pytest.fixture
def open_store(cleanup):
    def create_store(url, **settings):
        extra_config = {name.replace("_", "-"): value for name, value in settings.items()}
        store = Store(read_settings({"store": url} | extra_config, {}))
        cleanup.callback(store.close)
        return store

    return create_store
