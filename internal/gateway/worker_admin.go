package gateway

import (
	"cmp"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
	"sync"

	"github.com/rs/zerolog"

	"kvrelay/engine"
	"kvrelay/engine/pool"
	"kvrelay/internal/inference"
)

// A WorkerList is the response of the admin listener's /workers routes.
type WorkerList struct {
	Workers []WorkerStatus `json:"workers"`
}

// A WorkerStatus is one gateway's view of one worker of one model. openapi.yaml describes the fields.
type WorkerStatus struct {
	Model        string            `json:"model"`
	Name         string            `json:"name"`
	Pool         engine.Role       `json:"pool"`
	Address      string            `json:"address"`
	Health       pool.Health       `json:"health"`
	ErrorMessage string            `json:"error,omitempty"`
	Load         int               `json:"load"`
	Running      int               `json:"running"`
	Waiting      int               `json:"waiting"`
	Fingerprint  string            `json:"fingerprint"`
	Namespace    string            `json:"namespace"`
	Store        engine.StoreState `json:"store"`
	BlockSize    int               `json:"block_size"`
	ContextLen   int               `json:"context_length"`
	IsDrained    bool              `json:"drained"`
	IsIdle       bool              `json:"idle"`
}

// A modelWorker is a member of a model's pool.
type modelWorker struct {
	pool.Member
	modelNames []string
}

func (m *modelManager) listWorkers() (workers []modelWorker) {
	for _, model := range m.listModels() {
		for _, member := range model.pool.ListMembers() {
			workers = append(workers, modelWorker{member, model.names})
		}
	}
	return workers
}

func newWorkerList(workers []modelWorker) (list WorkerList) {
	for _, worker := range workers {
		list.Workers = append(list.Workers, WorkerStatus{
			Model: worker.modelNames[0], Name: worker.Name, Pool: worker.Role, Address: worker.Address, Health: worker.Health, ErrorMessage: worker.ErrorMessage,
			Load: worker.Load, Running: worker.Status.Running, Waiting: worker.Status.Waiting,
			Fingerprint: worker.FingerprintID, Namespace: worker.Namespace, Store: worker.Store, BlockSize: worker.BlockSize, ContextLen: worker.ContextLen,
			IsDrained: worker.IsDrained, IsIdle: worker.IsIdle,
		})
	}
	return list
}

// An adminError is the "error" member of a failed response.
type adminError struct {
	status  int
	Code    string `json:"code"`
	Message string `json:"message"`
}

func newAdminError(status int, code, format string, args ...any) *adminError {
	return &adminError{status, code, fmt.Sprintf(format, args...)}
}

func (e *adminError) write(w http.ResponseWriter) {
	writeAdminJSON(w, e.status, map[string]*adminError{"error": e})
}

func writeAdminJSON(w http.ResponseWriter, status int, body any) {
	w.Header().Set("Content-Type", "application/json")
	w.Header().Set("Cache-Control", "no-store")
	w.WriteHeader(status)
	// A worker's report may contain invalid UTF-8. So only a disconnected client causes an error.
	_ = json.MarshalWrite(w, body, jsontext.AllowInvalidUTF8(true), jsontext.WithIndent("  "))
	_, _ = io.WriteString(w, "\n")
}

// A workerAdmin handles the routes that list, drain and undrain workers.
type workerAdmin struct {
	models *modelManager
	log    zerolog.Logger
	mu     sync.Mutex // makes the check for the last worker atomic with the drain
}

func (a *workerAdmin) handleList(w http.ResponseWriter, _ *http.Request) {
	writeAdminJSON(w, http.StatusOK, newWorkerList(a.models.listWorkers()))
}

// handleDrain drains the worker for a PUT request, and otherwise undrains it.
func (a *workerAdmin) handleDrain(w http.ResponseWriter, r *http.Request) {
	shouldDrain := r.Method == http.MethodPut
	key, failure := a.setDrained(r, shouldDrain)
	if failure != nil {
		failure.write(w)
		return
	}
	workers := slices.DeleteFunc(a.models.listWorkers(), func(worker modelWorker) bool { return worker.Key != key })
	for _, worker := range workers {
		a.log.Info().Str("id", engine.GetRequestID(r.Context())).Str("client", r.RemoteAddr).Str("model", worker.modelNames[0]).
			Str("worker", worker.Name).Str("address", worker.Address).Bool("drained", shouldDrain).Msg("an admin request set a worker's drain state")
	}
	writeAdminJSON(w, http.StatusOK, newWorkerList(workers))
}

func (a *workerAdmin) setDrained(r *http.Request, shouldDrain bool) (pool.WorkerKey, *adminError) {
	query := r.URL.Query()
	isForced, err := strconv.ParseBool(cmp.Or(query.Get("force"), strconv.FormatBool(query.Has("force"))))
	if err != nil {
		return pool.WorkerKey{}, newAdminError(http.StatusBadRequest, "invalid_value", "'force' must be true or false.")
	}
	nameOrAddress, _ := url.PathUnescape(r.PathValue("worker")) // chi leaves escapes in place. After an error, no worker matches.
	a.mu.Lock()
	defer a.mu.Unlock()
	workers := a.models.listWorkers()
	key, failure := findWorker(workers, nameOrAddress, query.Get("model"))
	if failure == nil && shouldDrain && !isForced {
		failure = checkRemainingWorkers(workers, key)
	}
	if failure == nil {
		a.models.drainSet.SetDrained(key, shouldDrain)
	}
	return key, failure
}

// findWorker returns the key of the worker with nameOrAddress, in the pool of modelName unless that is empty.
func findWorker(workers []modelWorker, nameOrAddress, modelName string) (pool.WorkerKey, *adminError) {
	target, err := pool.ParseTarget(pool.Both, nameOrAddress)
	var keys []pool.WorkerKey
	for _, worker := range workers {
		isMatch := strings.EqualFold(worker.Name, nameOrAddress) || err == nil && worker.Address == target.URL.Host
		if isMatch && (modelName == "" || slices.Contains(worker.modelNames, modelName)) && !slices.Contains(keys, worker.Key) {
			keys = append(keys, worker.Key)
		}
	}
	switch {
	case len(keys) == 1:
		return keys[0], nil
	case len(keys) > 1:
		return pool.WorkerKey{}, newAdminError(http.StatusConflict, "ambiguous_worker", "Several models have a worker named %q. Add ?model=NAME, or use its address.", nameOrAddress)
	case modelName != "":
		return pool.WorkerKey{}, newAdminError(http.StatusNotFound, "worker_not_found",
			"The model %q has no worker with that address or name. GET /workers lists them.", inference.TruncateText(modelName))
	}
	return pool.WorkerKey{}, newAdminError(http.StatusNotFound, "worker_not_found", "No worker has that address or name. GET /workers lists them.")
}

// checkRemainingWorkers fails if the worker with key is the only one in service for a model.
// The pool does not matter, because prefill and decode workers are each other's fallback.
func checkRemainingWorkers(workers []modelWorker, key pool.WorkerKey) *adminError {
	for _, worker := range workers {
		isReplacement := func(other modelWorker) bool {
			return other.Key != key && other.modelNames[0] == worker.modelNames[0] && other.Health.IsInService()
		}
		if worker.Key == key && worker.Health.IsInService() && !slices.ContainsFunc(workers, isReplacement) {
			return newAdminError(http.StatusConflict, "last_worker",
				"%s is the last worker in service for the model %q, whose new requests would get a 503. Add ?force=true to drain it anyway.", worker.Name, worker.modelNames[0])
		}
	}
	return nil
}
