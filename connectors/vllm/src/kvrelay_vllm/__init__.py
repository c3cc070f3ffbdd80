"""A vLLM KV connector that stores blocks in Redis and verifies each block before use.

vLLM instantiates `KVRelayConnector` once in its scheduler and once in each worker. In the scheduler, a
`Planner` looks up blocks and adds loads and saves to each step's `Plan`. In a worker, a `TransferWorker`
executes them on background threads and returns a `Report`. A block that fails verification is recomputed
and saved again.

`forced_prefix` and `worker_report` support the gateway's failover, and work without the connector.

Besides those two, only `connector`, `identity`, `metrics` and `support` import vLLM, and only `pages` torch.
"""
