package web

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"kvrelay/api/httpio"
	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/internal/inference"
	"kvrelay/internal/quota"
)

func (f *fixture) startRequest(ctx context.Context, id, tenant string) (context.Context, httpio.Observation) {
	return f.recorder.StartRequest(ctx, httpio.RequestInfo{ID: id, TenantLabel: tenant, ArrivalTime: time.Now()})
}

// serveRequest records a request that ends with err, after a sequence of items if there are any.
func (f *fixture) serveRequest(ctx context.Context, id, tenant string, err error, items ...any) {
	ctx, observation := f.startRequest(ctx, id, tenant)
	if items != nil {
		f.runSequence(ctx, items...)
	}
	result := httpio.RequestResult{Status: http.StatusOK, Err: err}
	if err != nil {
		result.Failure = inference.ToError(err)
		result.Status = httpio.GetStandardStatus(result.Failure)
	}
	observation.End(result)
}

func (f *fixture) assertMatches(query, expected string) {
	f.tb.Helper()
	if actual := f.fetchJSON("/search?" + query).Get("requests.#.[serial,id,tenant]").Raw; actual != expected {
		f.tb.Errorf("search for %s: actual %s, expected %s", query, actual, expected)
	}
}

var errRateLimited = &inference.Error{Kind: inference.KindRateLimited, Code: "rate_limit_exceeded", ExceededLimit: quota.Requests}

func TestRequestIncludesQueueTimeAndAllItsSequences(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		ctx, observation := fixture.startRequest(ctx, "a", "")
		time.Sleep(100 * time.Millisecond)
		for fixture.request.Choice = range 50 {
			badBlocks := engine.Counters{BlocksBad: fixture.request.Choice / 40}
			fixture.runSequence(ctx, newStageEvent(engine.Decode), newCountersEvent(badBlocks), newFinalTokenEvent())
		}
		fixture.assertState("[runningCount,requests.0.outcome]", `[1,""]`)
		observation.End(httpio.RequestResult{Status: http.StatusOK})
		fixture.assertState("requests.#.[outcome,ttftMs,promptTokens,completionTokens,sequenceCount,sequences.#.choice]", `[["done",100,70,50,50,[0,1,40,41]]]`)
		fixture.assertState("[runningCount,history.149.[requestCount,ttftMaxMs]]", "[0,[1,100]]")
	})
}

func TestFailureHoldsNoTextOfTheRequest(t *testing.T) {
	secret := fmt.Sprint("x", secretTokenID) // getState rejects a state that contains it.
	lostErr := errors.Join(engine.ErrNoWorker, fmt.Errorf("%w: %s", engine.ErrLost, secret))
	for _, testCase := range []struct {
		err                     error
		expected, expectedCause string
	}{
		{inference.NewInvalidValueError("temperature", "is %s", secret), `["rejected",400,"invalid_value","temperature"]`, "out of range"},
		{inference.NewInvalidValueError("logit_bias."+secret, "is invalid"), `["rejected",400,"invalid_value","logit_bias"]`, "out of range"},
		{inference.NewInvalidValueError("tools[0]."+secret, "is invalid"), `["rejected",400,"invalid_value","tools"]`, "out of range"},
		{inference.NewUnsupportedError(secret, "omit it"), `["rejected",400,"unsupported_parameter"]`, "not supported"},
		{inference.NewError(inference.KindInvalidRequest, "invalid_conversation", "%s", secret), `["rejected",400,"invalid_conversation"]`, "chat template"},
		{&engine.UpstreamError{Status: 400, Param: secret, Message: secret}, `["rejected",400,"invalid_request"]`, "engine rejected"},
		{errRateLimited, `["rejected",429,"rate_limit_exceeded"]`, "requests per minute"},
		{engine.ErrBusy, `["rejected",503,"overloaded"]`, "were full"},
		{lostErr, `["failed",503,"no_worker"]`, "worker was lost"},
		{fmt.Errorf("panic: %s", secret), `["failed",500,"internal_error"]`, "log has its text"},
	} {
		fixture := newFixture(t)
		fixture.serveRequest(t.Context(), "a", "", testCase.err, newStageEvent(engine.Decode))
		fixture.assertState("requests.0.[outcome,failure.status,failure.code,failure.param]", testCase.expected)
		if cause := fixture.getState().Get("requests.0.failure.cause").Str; !strings.Contains(cause, testCase.expectedCause) {
			t.Errorf("cause of %v: actual %q, expected it to contain %q", testCase.err, cause, testCase.expectedCause)
		}
	}
}

func TestRejectionsAndLoadEvictNoOtherKindOfRequest(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		stage, token := newStageEvent(engine.Decode), newFinalTokenEvent()
		fixture.startRequest(ctx, "running", "")
		fixture.serveRequest(ctx, "longest", "", nil, stage, newTokenEvent(), time.Minute, token)
		fixture.serveRequest(ctx, "late", "", nil, stage, time.Second, token)
		fixture.serveRequest(ctx, "failed", "", errors.New("a bug"))
		fixture.serveRequest(ctx, "faulty", "", nil, stage, newCountersEvent(engine.Counters{BlocksBad: 1}), token)
		fixture.serveRequest(context.WithValue(ctx, playgroundKey{}, true), "playground", "", nil, stage, token)
		fixture.serveRequest(ctx, "unavailable", "", engine.ErrNoWorker)
		for range 2 * recentCapacity {
			fixture.serveRequest(ctx, "flood", "", nil, stage, newTokenEvent(), 2*time.Millisecond, token)
			fixture.serveRequest(ctx, "flood", "", errRateLimited)
		}
		fixture.assertState(`requests.#(id!="flood")#.id`, `["unavailable","playground","faulty","failed","late","longest","running"]`)
		fixture.assertState("requests.#", fmt.Sprint(7+2*listedCount+slowestCount-2))
		if index := &fixture.recorder.requests; len(index.recent.requests) != recentCapacity || len(index.rejected[rejectedRateLimited].requests) != ringCapacity {
			t.Errorf("actual ring lengths %d and %d, expected their capacities", len(index.recent.requests), len(index.rejected[rejectedRateLimited].requests))
		}
		time.Sleep(5 * time.Minute)
		fixture.assertState("requests.#(isSlowest==true)#", "[]")
	})
}

func TestSearchFindsUnlistedAndRepeatedIDs(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		fixture.serveRequest(ctx, "retry", "ann", errRateLimited)
		fixture.serveRequest(ctx, "retry", "ann", nil)
		fixture.startRequest(ctx, "retry-2", "bob")
		for range recentCapacity - 1 {
			fixture.serveRequest(ctx, "other", "", nil)
		}
		fixture.assertMatches("id=retry", `[[2,"retry","ann"],[1,"retry","ann"]]`)
		fixture.assertMatches("id=retry&serial=1", `[[1,"retry","ann"]]`)
		fixture.assertMatches("id=RETRY-", `[[3,"retry-2","bob"]]`)
		fixture.assertMatches("id=", "[]")
		if matchCount := fixture.fetchJSON("/search?id=other").Get("requests.#").Int(); matchCount != listedCount {
			t.Errorf("matches of a frequent id: actual %d, expected %d", matchCount, listedCount)
		}

		fixture.hidesTenants = true
		fixture.assertMatches("id=retry-", "[]")
		fixture.assertMatches("id=retry-2", `[[3,"retry-2"]]`)
		fixture.assertState("[hidesTenants,tenants,requests.#.id,requests.#.tenant]", "[true,[],[],[]]")
	})
}

func TestTenantUsageIsBoundedAndExpires(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		fixture.serveRequest(ctx, "", "ann", nil, newStageEvent(engine.Decode), newCountersEvent(engine.Counters{CachedTokens: 64}), newTokenEvent(), newFinalTokenEvent())
		fixture.serveRequest(ctx, "", "ann", engine.ErrNoWorker, engine.ErrNoWorker) // It reaches no worker, so it uses no tokens.
		fixture.serveRequest(ctx, "", "ann", errors.New("a bug"))
		fixture.startRequest(ctx, "", "ann")
		fixture.assertState("tenants", `[{"name":"ann","runningCount":1,"requestCount":3,"rejectedCount":1,"failedCount":1,"promptTokens":70,"cachedTokens":64,"completionTokens":2}]`)

		for i := range 2 * maxTenantCount {
			fixture.serveRequest(ctx, "", fmt.Sprint("tenant-", i), errRateLimited)
		}
		fixture.assertState("tenants.[#,0.name,50.[name,rejectedCount]]", fmt.Sprintf(`[51,"ann",["",%d]]`, 2*maxTenantCount-49))
		if tenantCount := len(fixture.recorder.tenants.usageByLabel); tenantCount != maxTenantCount {
			t.Errorf("tenants in the table: actual %d, expected %d", tenantCount, maxTenantCount)
		}
		time.Sleep(5 * time.Minute)
		fixture.serveRequest(ctx, "", "bob", errRateLimited)
		fixture.assertState("tenants.#.[name,runningCount,requestCount]", `[["bob",0,1],["ann",1,0]]`)
	})
}

func TestBackgroundSequencesOutliveTheirRequest(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		ctx, observation := fixture.startRequest(ctx, "a", "ann")
		receiveEvents, stop := fixture.startSequence(ctx, newStageEvent(engine.Decode), newTokenEvent(), newFinalTokenEvent())
		receiveEvents(2)
		observation.End(httpio.RequestResult{Status: http.StatusOK, Err: inference.ErrClientGone, Failure: inference.ToError(inference.ErrClientGone)})
		fixture.assertState("requests.#.[outcome,isBackground,completionTokens]", `[["",true,1]]`)
		receiveEvents(1)
		stop()
		fixture.runSequence(ctx, newStageEvent(engine.Decode), newFinalTokenEvent()) // It starts after its request has ended.
		fixture.assertState("requests.#.[id,outcome,isBackground,completionTokens]", `[["a","done",true,1],["a","done",true,2]]`)
		fixture.assertState("tenants.0.[requestCount,completionTokens]", "[1,3]")
	})
}

func TestUnstreamedForwardedResponseUsesReportedUsage(t *testing.T) {
	runWithFixture(t, func(ctx context.Context, fixture *fixture) {
		forwarder := fakeEngine{newStageEvent(engine.Decode), time.Second, engine.Event{Kind: engine.EventFrames, FinishReason: engine.FinishStop}}
		ctx, observation := fixture.startRequest(ctx, "a", "")
		observation.RecordAdmission("m", false)
		for _, err := range fixture.recorder.WrapBackend(fixture.model, engine.Backend{Forwarder: forwarder}).Forwarder.Forward(ctx, engine.ForwardRequest{Path: engine.PathChat}) {
			if err != nil {
				t.Fatal(err)
			}
		}
		observation.End(httpio.RequestResult{Status: http.StatusOK, Stats: inference.Stats{StageCount: 1, PromptTokens: 30, CompletionTokens: 40}})
		fixture.assertState("requests.0.[promptTokens,completionTokens,ttftMs,sequences.0.lacksTokenTimes]", "[30,40,true]")
		fixture.assertState("history.149", `{"completionTokens":40,"promptTokens":30,"requestCount":1}`)
	})
}

func TestWorkerLossOutlastsOutageUnlessPlanned(t *testing.T) {
	stage := newStageEvent(engine.Decode)
	items := []any{stage, newTokenEvent(), newCountersEvent(engine.Counters{Failovers: 1}), stage, newFinalTokenEvent()}
	for health, expected := range map[pool.Health]string{pool.Down: `[["decode-0",2]]`, pool.Healthy: `[["decode-0",2]]`, pool.Draining: "[]"} {
		runWithFixture(t, func(ctx context.Context, fixture *fixture) {
			fixture.model.Members = func() []pool.Member { return []pool.Member{{Name: "decode-0", Health: health}} }
			fixture.runSequence(ctx, items...)
			fixture.runSequence(ctx, items...)
			fixture.assertState("[workerLosses.#.[worker,sequenceCount],requests.0.sequences.0.stages.#.[isFailover]]", "["+expected+",[[],[true]]]")
			time.Sleep(5 * time.Minute)
			fixture.assertState("workerLosses", "[]")
		})
	}
	var losses workerLossList
	for i := range 2 * maxWorkerLossCount {
		losses.add("m", fmt.Sprint(i), 0)
	}
	if len(losses) != maxWorkerLossCount || slices.ContainsFunc(losses, func(loss workerLoss) bool { return loss.Worker == "0" }) {
		t.Errorf("actual losses %v, expected the last %d", losses, maxWorkerLossCount)
	}
}
