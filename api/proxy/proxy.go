// Package proxy is the wire protocol of passthrough mode. It forwards a client's JSON
// request to a worker that has its own text layer, and relays the worker's frames.
package proxy

import (
	"cmp"
	"net/http"

	"kvrelay/api/httpio"
	"kvrelay/engine"
	"kvrelay/internal/inference"
	"kvrelay/internal/rawjson"
)

// A passthroughRequest is the fields that the gateway reads in passthrough mode.
// Their types are stricter than vLLM's, so that both interpret an accepted request equally.
type passthroughRequest struct {
	Model            string          `json:"model"`
	CacheSalt        string          `json:"cache_salt" validate:"max=1024"`
	ChoicesPerPrompt *httpio.Integer `json:"n"          validate:"omitnil,min=1,max=128"`
	UseBeamSearch    bool            `json:"use_beam_search"`
	ReturnTokenIDs   bool            `json:"return_token_ids"`
	Background       bool            `json:"background"`
	Stream           bool            `json:"stream"`
	StreamOptions    struct {
		IncludeUsage bool `json:"include_usage"`
	} `json:"stream_options"`
}

// A Proxy forwards the requests for models in passthrough mode.
type Proxy struct {
	service              *inference.Service
	decoder              *httpio.Decoder
	adapters             map[string]httpio.ForwardAdapter      // by path
	backgroundForwarders map[string]httpio.BackgroundForwarder // by path
}

// New returns a Proxy for the models of service.
func New(service *inference.Service, decoder *httpio.Decoder) *Proxy {
	return &Proxy{
		service: service, decoder: decoder,
		adapters: map[string]httpio.ForwardAdapter{}, backgroundForwarders: map[string]httpio.BackgroundForwarder{},
	}
}

// SetAdapter applies adapter to the requests that are forwarded to path. Call it before serving.
func (p *Proxy) SetAdapter(path string, adapter httpio.ForwardAdapter) { p.adapters[path] = adapter }

// SetBackgroundForwarder passes the background requests for path to forwarder. Call it before serving.
func (p *Proxy) SetBackgroundForwarder(path string, forwarder httpio.BackgroundForwarder) {
	p.backgroundForwarders[path] = forwarder
}

// WithPassthrough returns a handler that forwards a request to path on a worker if its model is
// in passthrough mode, and otherwise calls fallback. Clients can reach no other path of a worker.
func (p *Proxy) WithPassthrough(path string, fallback httpio.Handler) httpio.Handler {
	return func(w *httpio.ResponseWriter, r *http.Request) error {
		models := p.service.GetAllowedModels(w.Caller())
		if !models.HasPassthrough() {
			return fallback(w, r)
		}
		body, err := httpio.ReadBody(w, r)
		if err != nil {
			return err
		}
		model, err := models.ResolveModel(rawjson.GetMember(body, "model").Str)
		if err != nil || !model.IsPassthrough() {
			return fallback(w, r) // It reports an invalid body before an unknown model.
		}
		return p.forwardRequest(w, r, model, path, body)
	}
}

func (p *Proxy) forwardRequest(w *httpio.ResponseWriter, r *http.Request, model *inference.ServedModel, path string, body []byte) error {
	var fields passthroughRequest
	if err := p.decoder.DecodeRequest(w, r, &fields); err != nil {
		return err
	}
	w.SetModel(model)
	newRequest := func(body []byte) *inference.Request {
		members := rawjson.ParseObject(body)
		req := inference.NewForwardedRequest(w.Caller(), model, engine.ForwardRequest{
			Path: path, Body: body, Model: cmp.Or(fields.Model, model.Names[0]), RoutingKey: buildRoutingKey(members, model.ContextLen),
			Share: w.Caller().Share,
		}, fields.CacheSalt, fields.Stream || fields.Background)
		req.SetForwardedSequences(countSequences(members, &fields, path, model.ContextLen))
		return req
	}
	if forwarder := p.backgroundForwarders[path]; fields.Background && forwarder != nil {
		return forwarder(w, r, body, newRequest)
	} else if fields.Background {
		return inference.NewUnsupportedError("background", "send a synchronous or streamed request")
	}
	filter := httpio.FrameFilter(func(frame engine.Frame, _ bool) engine.Frame { return frame })
	adapter := p.adapters[path]
	if adapter != nil {
		var err error
		if body, filter, err = adapter(w, body); err != nil {
			return err
		}
	}
	req := newRequest(body)
	switch {
	case !engine.IsGenerationPath(path):
		w.Caller().Grant.Job().ReleaseSlot()
		ctx, release := httpio.NewClientContext(r)
		defer release()
		response, err := p.service.FetchResponse(ctx, req)
		if err != nil {
			return err
		}
		return w.WriteRawJSON(response.JSON)
	case fields.Stream:
		return httpio.Generate(w, r, p.service, req, &frameEncoder{
			events: w.Events(), filter: filter, shouldIncludeUsage: fields.StreamOptions.IncludeUsage, hasNamedEvents: engine.HasNamedEvents(path),
		})
	case adapter != nil, path == engine.PathMessages:
		return httpio.Generate(w, r, p.service, req, filteredBodyEncoder{bodyEncoder{w}, filter})
	}
	return httpio.Generate(w, r, p.service, req, bodyEncoder{w})
}
