apiVersion: v2
name: kvrelay
description: An OpenAI-compatible inference gateway, with prefill and decode pools of native or vLLM workers
type: application
version: 0.1.0
kubeVersion: ">=1.31.0-0"
