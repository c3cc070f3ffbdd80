package doctor

import (
	"context"
	"errors"
	"net/netip"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/engine/relay"
)

func buildMember(address string, role engine.Role, namespace string) pool.Member {
	return pool.Member{Address: address, Role: role, Health: pool.Healthy, Store: engine.StoreUp, Namespace: namespace}
}

func TestSelectPairsCoversEveryWorkerThatCanHandOff(t *testing.T) {
	var actual []string
	for _, pair := range selectPairs([]pool.Member{
		buildMember("p1", engine.Prefill, "a"), buildMember("p2", engine.Prefill, "a"), buildMember("p3", engine.Prefill, "a"), buildMember("p4", engine.Prefill, "c"),
		buildMember("w1", pool.Both, "b"), buildMember("w2", pool.Both, "c"),
		buildMember("d1", engine.Decode, "a"), buildMember("d2", engine.Decode, "a"), buildMember("d3", engine.Decode, "b"), buildMember("d4", engine.Decode, "d"),
	}) {
		actual = append(actual, pair.prefill.Address+">"+pair.decode.Address)
	}
	if expected := []string{"p1>d1", "p2>d2", "w1>d3", "p3>d1"}; !slices.Equal(actual, expected) {
		t.Errorf("actual %q, expected %q", actual, expected)
	}
}

// The model has 128 KiB per token, as Llama-3.1-8B does.
func TestDemandIsComparedWithCapacityAndBandwidth(t *testing.T) {
	demand := kvDemand{bytesPerToken: 128 << 10, contextLen: 32768, prefillTokenRate: 8192, prefillWorkerCount: 2}
	for _, test := range []struct {
		finding        Finding
		expectedStatus Status
		expectedText   string
	}{
		{compareCapacity(demand, 5<<30, 2), StatusOK, "65,536 tokens"},
		{compareCapacity(demand, 4<<30, 2), StatusWarning, "at least 5120mb"},
		{compareRate(demand, bandwidth{write: 2 << 30, read: 3 << 30}), StatusOK, "produces 2.0 GiB/s"},
		{compareRate(demand, bandwidth{write: 3 << 30, read: 1 << 29}), StatusWarning, "4.0-fold"},
		{compareRate(demand, bandwidth{}), StatusSkipped, "not measured"},
	} {
		if actual := test.finding; actual.Status != test.expectedStatus || !strings.Contains(actual.Observed+actual.Fix, test.expectedText) {
			t.Errorf("actual %+v, expected %s with %q", actual, test.expectedStatus, test.expectedText)
		}
	}
}

func TestNamespaceMismatchOfTwoWorkersIsOneFinding(t *testing.T) {
	if actual := checkNamespaces([]pool.Member{buildMember("p", engine.Prefill, "a"), buildMember("d", engine.Decode, "b")}); len(actual) != 1 || actual[0].Status != StatusFailed {
		t.Errorf("actual %+v, expected one failure", actual)
	}
}

func TestDNSNameWithoutAddressFails(t *testing.T) {
	target, _ := pool.ParseTarget(engine.Decode, "dns+http://decode.invalid:9000")
	lookUpName := func(context.Context, string, string) ([]netip.Addr, error) { return nil, errors.New("no such host") }
	findings, _ := checkModel(t.Context(), ModelConfig{Targets: []pool.Target{target}, LoadDriver: func(context.Context, zerolog.Logger) (Driver, error) {
		return Driver{PoolConfig: pool.Config{Lookup: lookUpName}, NewBackend: relay.NewNativeBackend}, nil
	}}, time.Minute, nil, nil)
	if actual := findings[0]; actual.Status != StatusFailed || actual.Subject != "decode.invalid" || !strings.Contains(actual.Observed, "no such host") {
		t.Errorf("actual %+v, expected a failure with the name and the cause", actual)
	}
}

func TestGatewayViewReportsWorkersThatOnlyTheGatewayCannotUse(t *testing.T) {
	members := []pool.Member{buildMember("a", pool.Both, ""), buildMember("b", pool.Both, ""), buildMember("c", pool.Both, "")}
	var actual []string
	for _, finding := range compareGatewayView("m", members, []gatewayWorker{
		{"other", "a", pool.Down, ""}, {"m", "a", pool.Healthy, ""}, {"m", "b", pool.Drained, ""}, {"m", "c", pool.Stuck, ""}, {"m", "d", pool.Healthy, ""}, {"m", "e", pool.Leaving, ""},
	}) {
		actual = append(actual, finding.Subject+" "+string(finding.Status))
	}
	if expected := []string{"worker b warning", "worker c failed", "worker d warning"}; !slices.Equal(actual, expected) {
		t.Errorf("actual %q, expected %q", actual, expected)
	}
}

func TestTextReportKeepsEachFindingOnItsLines(t *testing.T) {
	var actual strings.Builder
	_ = Report{
		Finding{Check: checkRedisConnection}.withResult(StatusOK, "connected", ""),
		Finding{Check: checkWorker, Model: "m", Subject: "decode a:1"}.withMessage(StatusFailed, "one\n\x1btwo; restart it", ""),
	}.WriteText(&actual)
	const expected = `ok       redis            connected

Model m
FAILED   worker           decode a:1: one two
                          fix: restart it

1 ok, 0 skipped, 0 warnings, 1 failed
`
	if actual.String() != expected {
		t.Errorf("actual:\n%s\nexpected:\n%s", &actual, expected)
	}
}
