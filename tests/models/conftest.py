import pytest
from synthetic_photos import SyntheticPhotos


@pytest.fixture
def synthetic(shared_synthetic_photos):
    shared_synthetic_photos.generator.manual_seed(0)  # so that no test depends on the order of the tests
    return shared_synthetic_photos


@pytest.fixture(scope="module")
def shared_synthetic_photos(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LATENTLANG_CACHE", str(tmp_path_factory.mktemp("synthetic-cache")))
        yield SyntheticPhotos(tmp_path_factory.mktemp("synthetic-photos"))
