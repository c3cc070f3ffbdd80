package engine

import (
	"errors"
	"fmt"
)

// Errors of remote engines and of the relay.
var (
	// ErrLost marks a request whose worker crashed, stalled or became unreachable.
	ErrLost = errors.New("the worker is lost")
	// ErrNotYetConnected is the state of a worker until the first attempt to connect to it has ended.
	ErrNotYetConnected = errors.New("not yet connected")
	// ErrMisconfigured marks a worker that is unusable until a setting changes.
	ErrMisconfigured = errors.New("configuration error")
	// ErrUnsupported marks a message with a required field or kind that its receiver's release
	// does not know. Unlike after [ErrInvalid], another worker may serve the request.
	ErrUnsupported = errors.New("unsupported protocol feature")
	// ErrNoWorker marks a request for which no worker is available.
	ErrNoWorker = errors.New("no worker is available")
)

// A NoWorkerError is an [ErrNoWorker] while other workers are in service.
type NoWorkerError struct {
	// Reason explains why those workers cannot continue the sequence. Clients may see it.
	Reason string
}

func (e *NoWorkerError) Error() string { return fmt.Sprintf("%v: %s", ErrNoWorker, e.Reason) }
func (e *NoWorkerError) Unwrap() error { return ErrNoWorker }

// ErrDiverged marks a sequence whose replacement worker did not reproduce the output that was
// already delivered. It is final, and no fault of that worker.
var ErrDiverged error = &NoWorkerError{Reason: "its worker was lost, and the replacement did not reproduce the output that was already sent"}

// NewConfigError returns an [ErrMisconfigured]. Its text should name the setting to change.
func NewConfigError(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrMisconfigured, fmt.Sprintf(format, args...))
}

// A Report is the state that a worker reports to one gateway.
type Report struct {
	// Instance changes when the worker restarts, which discards its cached pages.
	Instance uint64
	Info
	Status Status
	// PeerSequenceCount is the number of sequences from other gateways, and PeerGatewayCount the number of those gateways.
	PeerSequenceCount, PeerGatewayCount int
	Store                               StoreState
	// IsDraining signals gateways to fail over their sequences to other workers.
	IsDraining bool
}

// A StoreState indicates whether a worker can exchange blocks with other workers.
type StoreState string

// The states of a worker's store.
const (
	StoreUp      StoreState = "up"
	StoreDown    StoreState = "down"
	StorePrivate StoreState = "private" // no other worker can reach it
)

// A LocalEngine is an engine in this process.
type LocalEngine interface {
	Engine
	GetInfo() Info
	Status() Status
}
