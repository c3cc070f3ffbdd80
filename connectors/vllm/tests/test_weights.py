import shutil

import pytest

from kvrelay_vllm.errors import SetupError
from kvrelay_vllm.weights import AdapterDigestCache, compute_weights_digest


@pytest.fixture
def model_directory(tmp_path):
    model_directory = tmp_path / "model"
    model_directory.mkdir()
    for name in "1.safetensors", "2.safetensors", "adapter_config.json":
        (model_directory / name).write_bytes(bytes(300_000))
    return model_directory


def test_digest_depends_on_file_content_and_not_on_the_directory(model_directory, tmp_path):
    copy_directory = shutil.copytree(model_directory, tmp_path / "copy")
    (copy_directory / "README.md").write_text("A copy.")
    assert compute_weights_digest(str(copy_directory)) == compute_weights_digest(str(model_directory))
    (copy_directory / "2.safetensors").write_bytes(bytes(299_999) + b"\1")
    assert compute_weights_digest(str(copy_directory)) != compute_weights_digest(str(model_directory))


def test_model_without_weight_files_is_rejected(tmp_path):
    with pytest.raises(SetupError, match="no weight files"):
        compute_weights_digest(str(tmp_path))


def test_an_adapter_that_changes_under_its_id_bypasses_the_store(model_directory):
    adapters = AdapterDigestCache()
    first_digest = adapters.get_digest(1, str(model_directory))
    assert (
        first_digest
        == adapters.get_digest(1, str(model_directory))
        == adapters.get_digest(2, f"{model_directory}/")
    )
    (model_directory / "adapter_config.json").write_text('{"lora_alpha": 2}')
    assert adapters.get_digest(1, str(model_directory)) is None
    assert adapters.get_digest(3, str(model_directory)) not in (None, first_digest)
    (model_directory / "adapter_config.json").unlink()
    assert adapters.get_digest(4, str(model_directory)) is None
