import pytest

from tests.support.image_cache import ImageCacheHarness
from tests.support.images import RUNTIMES, build_shell_layer
from tests.support.registry import DockerRegistry, RegistryProxy


@pytest.fixture(scope="package")
def registry(tmp_path_factory):
    server = DockerRegistry(tmp_path_factory.mktemp("registry"))
    server.shell = server.push_image("test/shell:1", [build_shell_layer()], env=["OF_IMAGE=a b"], workdir="/srv")
    yield server
    server.close()


@pytest.fixture
def proxy(registry):
    proxy = RegistryProxy(registry)
    proxy.shell = f"{proxy.address}/test/shell:1"
    yield proxy
    proxy.close()


@pytest.fixture(params=RUNTIMES)
def cache(request, tmp_path):
    return ImageCacheHarness(tmp_path, request.param)
