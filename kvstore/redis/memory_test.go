package redis

import "testing"

func TestMemoryPolicy(t *testing.T) {
	newServer := func(addr string, usedBytes, replicaCount int64) ServerInfo {
		return ServerInfo{Addr: addr, UsedBytes: usedBytes, hostBytes: 24_000, replicaCount: replicaCount}
	}
	limitedServer := ServerInfo{UsedBytes: 23_000, MaxBytes: 23_000, hostBytes: 24_000}
	for name, testCase := range map[string]struct {
		masters   []ServerInfo
		wasPaused bool
		expected  memoryUsage
	}{
		"below a quarter":         {[]ServerInfo{newServer("a", 5999, 0)}, false, memoryUsage{memoryUnlimited, "a", 5999, 6000}},
		"at a quarter":            {[]ServerInfo{newServer("a", 6000, 0)}, false, memoryUsage{memoryPaused, "a", 6000, 6000}},
		"paused, at 90%":          {[]ServerInfo{newServer("a", 5400, 0)}, true, memoryUsage{memoryPaused, "a", 5400, 6000}},
		"paused, below 90%":       {[]ServerInfo{newServer("a", 5399, 0)}, true, memoryUsage{memoryUnlimited, "a", 5399, 6000}},
		"maxmemory is trusted":    {[]ServerInfo{limitedServer}, true, memoryUsage{state: memoryLimited}},
		"no total_system_memory":  {[]ServerInfo{{UsedBytes: 1 << 40}}, true, memoryUsage{state: memoryUnknown}},
		"replicas count as nodes": {[]ServerInfo{newServer("a", 2000, 2)}, false, memoryUsage{memoryPaused, "a", 2000, 2000}},
		"shard with the highest usage ratio": {
			[]ServerInfo{newServer("a", 10, 1), newServer("b", 1500, 0), limitedServer, newServer("c", 20, 0)},
			false,
			memoryUsage{memoryPaused, "b", 1500, 1500},
		},
	} {
		if actual := evaluateMemoryUsage(testCase.masters, defaultHostFraction, testCase.wasPaused); actual != testCase.expected {
			t.Errorf("%s: actual %+v, expected %+v", name, actual, testCase.expected)
		}
	}
}

func TestSavesTriggerChecksAndStopAtHeadroom(t *testing.T) {
	var guard *memoryGuard
	assertSave := func(byteCount int64, expectedAdmitted bool, expectedTriggerCount int) {
		t.Helper()
		if isAdmitted := guard.admitSave(byteCount); isAdmitted != expectedAdmitted || len(guard.checkTrigger) != expectedTriggerCount {
			t.Fatalf("a save of %d bytes: admitted is %t, with %d triggers", byteCount, isAdmitted, len(guard.checkTrigger))
		}
	}
	guard = &memoryGuard{checkTrigger: make(chan struct{}, 1)}
	guard.maxBytes.Store(40 << 20)
	assertSave(31<<20, true, 0)
	assertSave(1<<20, true, 1)
	<-guard.checkTrigger
	assertSave(7<<20, true, 0)
	assertSave(2<<20, true, 1)
	assertSave(1, false, 1)
}
