import gguf
import pytest
from huggingface_hub import constants

from llama_cffi.sources.hub_client import clamp_client_timeouts
from tests.models.smollm2 import write_tiny_checkpoint
from tests.sources.servers import HubHandler, WebHandler, run_server


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LLAMA_CFFI_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    for name in ("LLAMA_CFFI_OFFLINE", "HF_HUB_OFFLINE"):
        monkeypatch.delenv(name, raising=False)
    return tmp_path / "cache" / "models" / "v1"


@pytest.fixture(scope="session")
def model_bytes(tiny):
    return tiny().read_bytes()


@pytest.fixture(scope="session")
def checkpoint_files(tmp_path_factory):
    """The files of a tiny safetensors repository, by name."""
    directory = write_tiny_checkpoint(tmp_path_factory.mktemp("checkpoint"))
    return {path.name: path.read_bytes() for path in directory.iterdir()}


@pytest.fixture
def web(model_bytes, cache, monkeypatch):
    monkeypatch.setattr("llama_cffi.sources.web._INITIAL_BACKOFF_SECONDS", 0.001)
    with run_server(WebHandler) as server:
        server.files["model.gguf"] = model_bytes
        server.model_url = f"{server.url}/model.gguf"
        yield server


@pytest.fixture
def hub(tiny, cache, tmp_path, monkeypatch):
    """A mock Hub. The client reads the environment on import, so its constants are patched too."""
    with run_server(HubHandler) as server:
        server.repo, server.revisions = "owner/repo", {"main": server.files}
        server.file_headers, server.rejection = {}, None
        server.cache = tmp_path / "huggingface" / "hub"
        settings = {"HF_HUB_CACHE": str(server.cache), "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        for name, value in settings.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setattr(constants, name, value)
        monkeypatch.setenv("HF_HOME", str(server.cache.parent))
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, server.url)
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", server.url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        clamp_client_timeouts()  # Some tests call the client directly.
        yield server


@pytest.fixture(scope="session")
def shards(tiny, tmp_path_factory):
    """The tiny model, split into four shards by the gguf package."""
    directory, reader = tmp_path_factory.mktemp("shards"), gguf.GGUFReader(tiny())
    writer = gguf.GGUFWriter(
        directory / "tiny.gguf", "llama", split_max_tensors=-(-len(reader.tensors) // 4)
    )
    for key, field in reader.fields.items():
        if not key.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(key, field.contents(), *field.types)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    paths = sorted(directory.iterdir())
    assert len(paths) == 4
    return paths
