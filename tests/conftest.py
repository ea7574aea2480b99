import gc
import os
from collections import Counter

# Set these variables before importing the libraries that read them. Subprocesses inherit them.
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
# One thread per test worker avoids CPU oversubscription, and is enough for the tiny models.
os.environ["OMP_NUM_THREADS"] = "1"
# Hub mirrors recommend timeouts of decades, which overflow epoll's 32-bit milliseconds in httpcore2 2.19.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"

import huggingface_hub.constants
import pytest
import torch
from mock_hub import TOKEN, MockHub

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the cases that are marked as slow")


def pytest_collection_modifyitems(config, items):
    case_counts = Counter()
    for item in items:
        if (marker := item.get_closest_marker("slow")) and not config.getoption("--slow"):
            step = marker.kwargs.get("step")
            if not step or case_counts[item.function] % step:
                item.add_marker(pytest.mark.skip(reason="needs --slow"))
            case_counts[item.function] += 1


@pytest.fixture(scope="session", autouse=True)
def freeze_imported_objects():
    """Exclude the objects of imported modules from garbage collection, which each `Trainer.train` runs in full."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def set_seed():
    torch.manual_seed(0)


@pytest.fixture
def hub(monkeypatch, tmp_path_factory):
    """Point the real Hub client, here and in child processes, at a loopback server with a private cache."""
    home = tmp_path_factory.mktemp("hub_home")
    with MockHub() as server:
        settings = {"HF_ENDPOINT": server.url, "HF_TOKEN": TOKEN, "HF_HOME": str(home), "HF_HUB_DISABLE_XET": "1"}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
        constants = huggingface_hub.constants
        original_endpoint = constants.ENDPOINT
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(home / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        # `HfApi` instances created at import time have already read the endpoint.
        # An instance created during the test may be cached by a library, so it stores the original endpoint.
        endpoint = property(lambda _: server.url, lambda client, _: vars(client).update(endpoint=original_endpoint))
        monkeypatch.setattr(huggingface_hub.HfApi, "endpoint", endpoint, False)
        yield server


@pytest.fixture
def forbid_kernel_fallback(caplog):
    """Fail if the Triton kernels fail their self-test, because the PyTorch fallback would pass the test."""
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if "self-test" in record.getMessage()] == []
