import logging

# vLLM attaches its handler only to the "vllm" logger hierarchy.
log = logging.getLogger("vllm.kvrelay")
