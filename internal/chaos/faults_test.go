package chaos

import (
	"math/rand/v2"
	"os"
	"strings"
	"syscall"
	"time"

	"github.com/redis/go-redis/v9"
)

// A fault is a failure of one component of the cluster.
type fault struct {
	name, component string
	// inject starts the fault and returns a function that clears it.
	inject func() (clearFault func())
	// hasAffected reports whether a response shows that the fault affected its request.
	hasAffected func(*mergedResponse) bool
}

// buildFaults targets only the first worker of each pool and the first gateway. The
// others are never restarted, so a leak in them accumulates over the whole run.
func (c *cluster) buildFaults(rng *rand.Rand) (faults []fault) {
	for _, role := range []string{"prefill", "decode"} {
		faults = append(faults, c.buildWorkerFaults(role)...)
	}
	return append(append(faults, c.buildRedisFaults(rng)...), c.buildGatewayFault())
}

func (c *cluster) buildWorkerFaults(role string) []fault {
	worker := c.findContainers(role)[0]
	waitUntilBusy := func() *container {
		waitForTrigger(worker, func() bool { return worker.ReadMetric("kvrelay_requests_running") > 0 })
		return worker
	}
	hasFailedOver := func(response *mergedResponse) bool { return response.relayMetadata.Get("failovers").Int() > 0 }
	return []fault{
		{role + " worker killed", role, func() func() {
			waitUntilBusy().Kill()
			return worker.Start
		}, hasFailedOver},
		{role + " worker suspended", role, func() func() {
			waitUntilBusy().Signal("STOP")
			return func() {
				c.findContainers("gateway-b")[0].WaitForMetric(`kvrelay_workers_healthy{role="`+role+`"}`, 1)
				worker.Signal("CONT")
			}
		}, hasFailedOver},
	}
}

// corruptionScript corrupts a third of the blocks, each with one of six kinds of corruption.
const corruptionScript = `
math.randomseed(ARGV[1])
local keys = redis.call('KEYS', 'kvrelay:kv:*')
for _, key in ipairs(keys) do
	local kind = math.random(18)
	if kind == 1 then redis.call('DEL', key); redis.call('LPUSH', key, 'a list')
	elseif kind == 2 then redis.call('SET', key, 'short')
	elseif kind == 3 then redis.pcall('APPEND', key, 'long')
	elseif kind == 4 then redis.pcall('COPY', keys[math.random(#keys)], key, 'REPLACE')
	elseif kind == 5 then redis.pcall('BITFIELD', key, 'INCRBY', 'u1', math.random(500), 1)
	elseif kind == 6 then redis.pcall('BITFIELD', key, 'INCRBY', 'u1', 1000 + math.random(100000), 1)
	end
end
return #keys`

func (c *cluster) buildRedisFaults(rng *rand.Rand) []fault {
	server, ctx := c.findContainers("redis")[0], c.t.Context()
	client := redis.NewClient(&redis.Options{Addr: c.getAddress(server, "6379"), ReadTimeout: time.Minute})
	c.t.Cleanup(func() { _ = client.Close() })
	// A prefill worker saves lost blocks again before its stage ends, and the decode worker
	// loads them immediately afterwards. Suspending one decode worker, for less time than a
	// gateway needs to detect it, keeps some requests between the two stages.
	injectDuringHandoff := func(inject, clearFault func()) func() func() {
		return func() func() {
			decodeWorker := c.findContainers("decode")[0]
			decodeWorker.Signal("STOP")
			time.Sleep(500 * time.Millisecond)
			inject()
			decodeWorker.Signal("CONT")
			return clearFault
		}
	}
	flushStore := func() { assertNoError(c.t, client.FlushAll(ctx).Err()) }
	corruptBlocks := func() { assertNoError(c.t, client.Eval(ctx, corruptionScript, nil, rng.Int32()).Err()) }
	restartServer := func() {
		server.Start()
		c.waitForProbe(server)
	}
	hasLostBlocks := func(response *mergedResponse) bool {
		return response.relayMetadata.Get("tokens_recomputed").Int() > 0 && response.relayMetadata.Get("[blocks_bad,preemptions,failovers]").Raw == "[0,0,0]"
	}
	return []fault{
		{"Redis flushed", "redis", injectDuringHandoff(flushStore, func() {}), hasLostBlocks},
		{"Redis blocks corrupted", "redis", injectDuringHandoff(corruptBlocks, func() {}), func(response *mergedResponse) bool { return response.relayMetadata.Get("blocks_bad").Int() > 0 }},
		{"Redis killed and restarted", "redis", injectDuringHandoff(server.Kill, restartServer), hasLostBlocks},
	}
}

func (c *cluster) buildGatewayFault() fault {
	gateway := c.findContainers("gateway")[0]
	var signalTime time.Time
	var drainLog string
	return fault{"gateway restarted by SIGTERM", "gateway", func() func() {
		process, err := os.FindProcess(gateway.PID()) // Signal starts a shell, which may take longer than a request.
		assertNoError(c.t, err)
		waitForTrigger(gateway, func() bool { return gateway.ReadMetric("kvrelay_worker_load") > 0 })
		signalTime = time.Now()
		assertNoError(c.t, process.Signal(syscall.SIGTERM))
		return func() {
			if exitStatus := gateway.Wait(); exitStatus != 0 {
				c.t.Fatalf("gateway exit status after draining: actual %d, expected 0", exitStatus)
			}
			gatewayLog := gateway.ReadLog()
			drainLog = gatewayLog[strings.LastIndex(gatewayLog, `"message":"draining"`):]
			gateway.Start()
		}
	}, func(response *mergedResponse) bool {
		return response.sentAt.Before(signalTime) && strings.Contains(drainLog, response.requestID)
	}}
}

// waitForTrigger polls isTriggered, which may be true for only milliseconds. A timeout is not
// an error: the fault may then affect no request, and injectUntilRequestAffected retries.
func waitForTrigger(target *container, isTriggered func() bool) {
	for deadline := time.Now().Add(3 * time.Second); !isTriggered() && !target.HasExited() && time.Now().Before(deadline); {
		time.Sleep(2 * time.Millisecond)
	}
}
