"""Rejects vLLM versions that the connector has not been tested with."""

from collections.abc import Mapping

from .errors import SetupError
from .log import log

TESTED_VLLM_RELEASE = "0.36"
_OVERRIDE_VARIABLE = "KVRELAY_ALLOW_UNTESTED_VLLM"


def check_vllm_version(version: str, environ: Mapping[str, str]) -> None:
    """Raises SetupError unless version is a patch release of TESTED_VLLM_RELEASE or environ allows it.

    The connector API changes in every minor release, and a changed contract can corrupt KV with no error.
    """
    if version.startswith(f"{TESTED_VLLM_RELEASE}."):
        return
    message = f"the kvrelay connector is tested with vLLM {TESTED_VLLM_RELEASE}.x, and this is vLLM {version}"
    if environ.get(_OVERRIDE_VARIABLE, "").strip().lower() not in ("1", "true"):
        raise SetupError(
            f"{message}: install vLLM {TESTED_VLLM_RELEASE}.x or the kvrelay release for this version, "
            f"or set {_OVERRIDE_VARIABLE}=1 to start anyway"
        )
    log.warning("Starting because %s is set, but %s", _OVERRIDE_VARIABLE, message)
