package web

import "slices"

// A snapshot is a copy of a recorder's state.
type snapshot struct {
	StartUnixTime  int64        `json:"startUnixTimeMs"` // Unix time in milliseconds; all other times are relative to it
	Now            milliseconds `json:"nowMs"`
	BucketDuration milliseconds `json:"bucketDurationMs"`
	History        []bucket     `json:"history"`
	Requests       []requestRow `json:"requests"` // newest first
	RunningCount   int          `json:"runningCount"`
	WorkerLosses   []workerLoss `json:"workerLosses"`
	Tenants        []tenantRow  `json:"tenants"`
	HidesTenants   bool         `json:"hidesTenants"`
}

func (r *Recorder) takeSnapshot(showsTenants bool) snapshot {
	r.mu.Lock()
	defer r.mu.Unlock()
	slowest := r.requests.listSlowest(r.getElapsedTime())
	requests := r.requests.listLatest(slowest)
	rows := r.copyRows(requests, showsTenants)
	for i, request := range requests {
		rows[i].IsSlowest = slices.Contains(slowest, request)
	}
	for t := range r.runningTraces {
		t.flushTokenCounts(&r.history)
	}

	now := r.getElapsedTime() // It is read last, so that no copied token time is later.
	r.workerLosses.removeExpired(now)
	result := snapshot{
		StartUnixTime: r.startTime.UnixMilli(), Now: now, BucketDuration: bucketDuration, History: r.history.listBuckets(now),
		Requests: rows, RunningCount: r.requests.running.Len(), WorkerLosses: slices.Clone(r.workerLosses), HidesTenants: !showsTenants,
	}
	if showsTenants {
		result.Tenants = r.tenants.listRows(r.requests.listRunning(result.RunningCount), now)
	}
	return result
}

type searchResult struct {
	Requests []requestRow `json:"requests"` // newest first
	Now      milliseconds `json:"nowMs"`
}

// searchRequests needs a complete id unless showsTenants is set, so that other tenants' ids cannot be enumerated.
func (r *Recorder) searchRequests(id string, serial int, showsTenants bool) searchResult {
	r.mu.Lock()
	defer r.mu.Unlock()
	matches := r.requests.findRequests(searchQuery{id: id, serial: serial, allowsPrefix: showsTenants}, r.getElapsedTime())
	rows := r.copyRows(matches, showsTenants)
	for i := range rows {
		rows[i].ID = matches[i].ID
	}
	return searchResult{Requests: rows, Now: r.getElapsedTime()}
}

// copyRows returns deep copies of the rows of requests, with the tokens of their running sequences. The caller must hold mu.
func (r *Recorder) copyRows(requests []*liveRequest, showsTenants bool) []requestRow {
	rows, runningRows := make([]requestRow, len(requests)), map[*liveRequest]*requestRow{}
	for i, request := range requests {
		row := &rows[i]
		if *row = request.requestRow; !showsTenants {
			row.ID, row.Tenant = "", ""
		}
		for _, sequenceTrace := range request.traces {
			row.Sequences = append(row.Sequences, sequenceTrace.copyTrace())
		}
		if request.runningSequenceCount > 0 {
			runningRows[request] = row
		}
	}
	for sequenceTrace := range r.runningTraces {
		if row := runningRows[sequenceTrace.request]; row != nil {
			row.addUsage(sequenceTrace.copyUsage())
		}
	}
	return rows
}
