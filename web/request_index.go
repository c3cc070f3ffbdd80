package web

import (
	"container/list"
	"slices"
	"strings"
)

const (
	// listedCount is the number of requests that a snapshot takes from each list, and that a search returns.
	listedCount = 20
	// A search covers the last recentCapacity served requests, and the last ringCapacity of each other kind.
	recentCapacity = 1000
	ringCapacity   = 100
	// Each of rankingCount rankings has slowestCount requests.
	rankingCount = 2
	slowestCount = 10
)

// A requestIndex holds the requests that the page can list or find. Each kind has a
// list of its own, so that a high rate of one kind does not evict another.
type requestIndex struct {
	lastSerial int
	running    list.List // of *liveRequest, oldest first

	recent                     requestRing // all ended requests except rejected ones
	failed, faulty, playground requestRing
	rejected                   [rejectionClassCount]requestRing
	slowest                    window[[rankingCount]ranking]
}

// A requestRing is a ring buffer of the most recently added requests.
type requestRing struct {
	requests  []*liveRequest
	nextIndex int
}

func (r *requestRing) add(request *liveRequest, capacity int) {
	if len(r.requests) < capacity {
		r.requests = append(r.requests, nil)
	}
	r.requests[r.nextIndex], r.nextIndex = request, (r.nextIndex+1)%capacity
}

// appendLatest appends the listedCount most recently added requests to requests.
func (r *requestRing) appendLatest(requests []*liveRequest) []*liveRequest {
	for age := range min(listedCount, len(r.requests)) {
		requests = append(requests, r.requests[(r.nextIndex-1-age+len(r.requests))%len(r.requests)])
	}
	return requests
}

type latencyGetter func(*liveRequest) milliseconds

// latencyGetters are the measures by which requests are ranked: duration and time to first token.
var latencyGetters = [rankingCount]latencyGetter{
	func(request *liveRequest) milliseconds { return request.EndTime - request.StartTime },
	func(request *liveRequest) milliseconds { return request.TTFT },
}

// A ranking holds up to slowestCount requests, by descending latency.
type ranking []*liveRequest

func (r *ranking) add(request *liveRequest, getLatency latencyGetter) {
	latency, index := getLatency(request), len(*r)
	for index > 0 && getLatency((*r)[index-1]) < latency {
		index--
	}
	if index < slowestCount && latency > 0 {
		*r = slices.Insert((*r)[:min(len(*r), slowestCount-1)], index, request)
	}
}

func (x *requestIndex) addRunning(request *liveRequest) {
	x.lastSerial++
	request.Serial, request.runningElement = x.lastSerial, x.running.PushBack(request)
	if request.IsPlayground {
		x.playground.add(request, listedCount)
	}
}

func (x *requestIndex) markFaulty(request *liveRequest) {
	if !request.IsFaulty {
		request.IsFaulty = true
		x.faulty.add(request, ringCapacity)
	}
}

func (x *requestIndex) moveToEnded(request *liveRequest) {
	x.running.Remove(request.runningElement)
	request.runningElement = nil
	if request.Outcome == outcomeRejected {
		x.rejected[request.Failure.getRejectionClass()].add(request, ringCapacity)
		return
	}
	if x.recent.add(request, recentCapacity); request.Outcome == outcomeFailed {
		x.failed.add(request, ringCapacity)
	}
	rankings := x.slowest.getSlot(request.EndTime)
	for i, getLatency := range latencyGetters {
		rankings[i].add(request, getLatency)
	}
}

func (x *requestIndex) listRings() []*requestRing {
	rings := []*requestRing{&x.recent, &x.failed, &x.faulty, &x.playground}
	for i := range x.rejected {
		rings = append(rings, &x.rejected[i])
	}
	return rings
}

// listRunning returns the maxCount oldest running requests.
func (x *requestIndex) listRunning(maxCount int) (requests []*liveRequest) {
	for element := x.running.Front(); element != nil && len(requests) < maxCount; element = element.Next() {
		requests = append(requests, element.Value.(*liveRequest))
	}
	return requests
}

// listSlowest returns each ranking's requests of the last five minutes. A request may occur twice.
func (x *requestIndex) listSlowest(now milliseconds) (requests []*liveRequest) {
	for i, getLatency := range latencyGetters {
		var merged ranking
		for rankings := range x.slowest.getLiveSlots(now) {
			for _, request := range rankings[i] {
				merged.add(request, getLatency)
			}
		}
		requests = append(requests, merged...)
	}
	return requests
}

// listLatest returns the requests of a snapshot, newest first.
func (x *requestIndex) listLatest(slowest []*liveRequest) []*liveRequest {
	requests := append(x.listRunning(listedCount), slowest...)
	for _, ring := range x.listRings() {
		requests = ring.appendLatest(requests)
	}
	return sortUnique(requests)
}

// A searchQuery selects requests by id.
type searchQuery struct {
	id     string
	serial int // if it is not 0, it selects one of the requests with id
	// allowsPrefix selects the ids that start with id, in any case, if none equals it.
	allowsPrefix bool
}

// findRequests returns the listedCount newest matches of query.
func (x *requestIndex) findRequests(query searchQuery, now milliseconds) []*liveRequest {
	candidates := append(x.listRunning(x.running.Len()), x.listSlowest(now)...)
	for _, ring := range x.listRings() {
		candidates = append(candidates, ring.requests...)
	}
	var exactMatches, prefixMatches []*liveRequest
	for _, request := range candidates {
		switch {
		case query.id == "" || query.serial != 0 && query.serial != request.Serial:
		case request.ID == query.id:
			exactMatches = append(exactMatches, request)
		case query.allowsPrefix && strings.EqualFold(request.ID[:min(len(request.ID), len(query.id))], query.id):
			prefixMatches = append(prefixMatches, request)
		}
	}
	if exactMatches == nil {
		exactMatches = prefixMatches
	}
	matches := sortUnique(exactMatches)
	return matches[:min(len(matches), listedCount)]
}

func sortUnique(requests []*liveRequest) []*liveRequest {
	slices.SortFunc(requests, func(a, b *liveRequest) int { return b.Serial - a.Serial })
	return slices.Compact(requests)
}
