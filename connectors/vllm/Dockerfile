# vLLM's own image, with the connector installed. From the repository's root:
#   docker build -t kvrelay-vllm connectors/vllm
ARG VLLM_IMAGE=vllm/vllm-openai:v0.36.0
FROM ${VLLM_IMAGE}
COPY pyproject.toml /tmp/connector/
COPY src /tmp/connector/src
RUN python3 -m pip install --no-cache-dir /tmp/connector && rm -r /tmp/connector
