import re
from pathlib import Path

import pytest

from kvrelay_vllm.errors import SetupError
from kvrelay_vllm.vllm_version import TESTED_VLLM_RELEASE, check_vllm_version

REPOSITORY = Path(__file__).parents[3]


@pytest.mark.parametrize("version", ["0.36.0", "0.36.2+cpu"])
def test_patch_releases_of_the_tested_version_are_accepted(version, caplog):
    check_vllm_version(version, {})
    assert caplog.messages == []


@pytest.mark.parametrize("version", ["0.32.0", "0.37.0", "0.360.0", "1.0.0", "dev"])
def test_untested_version_is_rejected_unless_allowed(version, caplog):
    expected_message = f"tested with vLLM 0.36.x, and this is vLLM {version}"
    for environ in {}, {"KVRELAY_ALLOW_UNTESTED_VLLM": "0"}:
        with pytest.raises(SetupError, match=f"{expected_message}.*KVRELAY_ALLOW_UNTESTED_VLLM=1"):
            check_vllm_version(version, environ)
    check_vllm_version(version, {"KVRELAY_ALLOW_UNTESTED_VLLM": "1"})
    assert expected_message in caplog.text


@pytest.mark.parametrize(
    ("path", "pattern"),
    [(".ci/install-vllm", r"\nvllm_version=(\d+\.\d+)"), ("connectors/vllm/Dockerfile", r":v(\d+\.\d+)")],
)
def test_ci_and_the_image_use_the_tested_version(path, pattern):
    assert re.findall(pattern, (REPOSITORY / path).read_text()) == [TESTED_VLLM_RELEASE]
