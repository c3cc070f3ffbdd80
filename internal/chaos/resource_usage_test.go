package chaos

import (
	"io"
	"regexp"
	"slices"
	"testing"
)

// A resourceUsage is a sample of the resources that an idle process uses.
type resourceUsage struct{ residentMiB, goroutineCount, openFileCount float64 }

// waitForGarbageCollection waits for the next garbage collection in c. A gateway allocates
// tens of MiB before it collects, so memory growth indicates a leak only afterwards. Polling
// its metrics causes the allocations.
func (c *container) waitForGarbageCollection() {
	const gcCountMetric = "go_gc_duration_seconds_count"
	initialCount := c.ReadMetric(gcCountMetric)
	c.WaitUntil("a garbage collection", func() bool { return c.ReadMetric(gcCountMetric) > initialCount })
}

// waitUntilIdle waits until every activity gauge is 0. It returns the resource usage of
// the last container of each service, which no fault terminates.
func (c *cluster) waitUntilIdle() map[string]resourceUsage {
	c.t.Helper()
	usageByService := map[string]resourceUsage{}
	for _, name := range []string{"gateway", "prefill", "decode"} {
		for _, instance := range c.findContainers(name) {
			for _, gauge := range c.listActivityGauges(instance) {
				instance.WaitForMetric(gauge, 0)
			}
			usageByService[name] = resourceUsage{instance.ReadMetric("process_resident_memory_bytes") / (1 << 20), instance.ReadMetric("go_goroutines"), instance.ReadMetric("process_open_fds")}
		}
	}
	return usageByService
}

// listActivityGauges returns all gauges of instance except the health, capacity and reload gauges, so that new gauges are checked too.
func (c *cluster) listActivityGauges(instance *container) (names []string) {
	c.t.Helper()
	resp := sendRequest(c.t, instance.AdminURL+"/metrics", nil)
	defer resp.Body.Close()
	metricsText, err := io.ReadAll(resp.Body)
	assertNoError(c.t, err)
	for _, match := range regexp.MustCompile(`# TYPE (kvrelay_\w+) gauge`).FindAllSubmatch(metricsText, -1) {
		names = append(names, string(match[1]))
	}
	if names = slices.DeleteFunc(names, regexp.MustCompile(`_(up|healthy|shared|places|kv_pages|fingerprints|budget_bytes|config_last_reload_\w+)$`).MatchString); len(names) == 0 {
		c.t.Fatalf("%s exports no activity gauge", instance.service.dnsNames[0])
	}
	return names
}

// assertNoResourceLeak compares the last sample with the one at a third of the run, by which time
// page pools and buffers are resident.
func assertNoResourceLeak(t *testing.T, samples []map[string]resourceUsage) {
	t.Helper()
	for name, final := range samples[len(samples)-1] {
		var residentMiBSeries []int
		for _, sample := range samples {
			residentMiBSeries = append(residentMiBSeries, int(sample[name].residentMiB))
		}
		baseline := samples[len(samples)/3][name]
		t.Logf("%s: baseline %+.0f, final %+.0f; resident MiB per sample: %v", name, baseline, final, residentMiBSeries)
		// A worker keeps up to 16 idle connections to Redis.
		if final.residentMiB > baseline.residentMiB+24 || final.goroutineCount > baseline.goroutineCount+16 || final.openFileCount > baseline.openFileCount+16 {
			t.Errorf("%s: resource usage grew from %+.0f to %+.0f", name, baseline, final)
		}
	}
}
