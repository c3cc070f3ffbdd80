package openai

import (
	"context"
	"encoding/json/jsontext"
	"encoding/json/v2"
	"fmt"
	"slices"

	"github.com/tidwall/gjson"
	"github.com/tidwall/sjson"

	"kvrelay/api/httpio"
	"kvrelay/internal/inference"
	"kvrelay/internal/optional"
	"kvrelay/internal/responsestore"
)

const (
	// maxInputItems also bounds the items of a whole conversation.
	maxInputItems = 10_000

	previousResponseParam = "previous_response_id"
)

// turnParams are the fields of /v1/responses that the gateway interprets for every backend.
type turnParams struct {
	Input              jsontext.Value `json:"input"`
	PreviousResponseID string         `json:"previous_response_id"`
	Store              *bool          `json:"store"`
}

// A turn is a request's position in a conversation.
type turn struct {
	store        *responsestore.Store
	caller       inference.Caller
	id, parentID string
	shouldStore  bool

	history []jsontext.Value // the input and output items of the earlier turns
	input   []jsontext.Value // the request's items, with references resolved
	// isExpanded means that history and input are more than the request's own "input".
	isExpanded bool
}

// loadTurn loads the stored items that params refer to. The request must hold a CPU slot, and holds one afterwards.
func (h *Handlers) loadTurn(w *httpio.ResponseWriter, params *turnParams) (_ *turn, err error) {
	t := &turn{
		store: h.responses, caller: w.Caller(), id: responseIDPrefix + w.GeneratedID(), parentID: params.PreviousResponseID,
		shouldStore: h.responses != nil && optional.GetOrDefault(params.Store, true), isExpanded: params.PreviousResponseID != "",
	}
	if t.input, err = params.splitInput(); err != nil {
		return nil, err
	}
	if t.parentID != "" {
		if t.history, err = h.loadHistory(w, t); err != nil {
			return nil, err
		}
	}
	if len(t.history)+len(t.input) > maxInputItems {
		return nil, inference.NewInvalidValueError(previousResponseParam, "makes the conversation longer than %d items", maxInputItems)
	}
	return t, h.resolveReferences(w, t)
}

func (p *turnParams) splitInput() (items []jsontext.Value, _ error) {
	switch {
	case p.Input.Kind() == '"':
		return []jsontext.Value{slices.Concat([]byte(`{"role":"user","content":`), p.Input, []byte(`}`))}, nil
	case p.Input.Kind() == '[':
		items = splitJSONList(p.Input, maxInputItems+1)
	case optional.IsAbsent(p.Input) && p.PreviousResponseID != "":
		return nil, nil
	}
	switch {
	case len(items) == 0 && (p.PreviousResponseID == "" || p.Input.Kind() != '['):
		return nil, inference.NewInvalidValueError("input", "must be a string or a list of at least one item")
	case len(items) > maxInputItems:
		return nil, inference.NewInvalidValueError("input", "must have a length of at most %d", maxInputItems)
	}
	return items, nil
}

// splitJSONList returns at most maxCount elements of a valid JSON list. They alias list.
func splitJSONList(list []byte, maxCount int) (elements []jsontext.Value) {
	for _, element := range gjson.ParseBytes(list).ForEach {
		if elements = append(elements, list[element.Index:][:len(element.Raw):len(element.Raw)]); len(elements) == maxCount {
			break
		}
	}
	return elements
}

func joinJSONList(elements []jsontext.Value) []byte {
	byteCount := len("[]")
	for _, element := range elements {
		byteCount += len(element) + len(",")
	}
	list := append(make([]byte, 0, byteCount), '[')
	for i, element := range elements {
		if i > 0 {
			list = append(list, ',')
		}
		list = append(list, element...)
	}
	return append(list, ']')
}

func (h *Handlers) loadHistory(w *httpio.ResponseWriter, t *turn) (items []jsontext.Value, _ error) {
	if h.responses == nil {
		return nil, inference.NewUnsupportedError(previousResponseParam, "this server does not store responses, so send the whole conversation as 'input'")
	}
	records, err := h.loadConversation(w, t.parentID, t.shouldStore)
	if err != nil {
		return nil, convertStoreError(err, t.parentID, previousResponseParam)
	}
	// Only a background response is stored before it ends, and it has no output until then.
	if string(records[len(records)-1].Parts[responsestore.PartOutput]) == "[]" {
		responseJSON, err := h.loadResponse(w, t.parentID)
		if err != nil {
			return nil, err
		}
		if status := gjson.GetBytes(responseJSON, "status").Str; status == "queued" || status == "in_progress" {
			return nil, inference.NewInvalidValueError(previousResponseParam, "names a response that has not ended")
		}
	}
	for _, record := range records {
		for _, part := range []responsestore.Part{responsestore.PartInput, responsestore.PartOutput} {
			items = append(items, splitJSONList(record.Parts[part], max(1, maxInputItems+1-len(items)))...)
		}
	}
	for _, item := range items {
		if err := httpio.ReserveJSONMemory(w, item); err != nil {
			return nil, err
		}
	}
	return items, nil
}

// resolveReferences replaces each item_reference in t.input by its item.
func (h *Handlers) resolveReferences(w *httpio.ResponseWriter, t *turn) error {
	locations := map[int]itemLocation{} // by index in t.input
	paramsByResponseID := map[string]string{}
	query := responsestore.Query{Parts: []responsestore.Part{responsestore.PartOutput}, ShouldRenew: t.shouldStore}
	for i, item := range t.input {
		itemID, isReference := readItemReference(item)
		if !isReference {
			continue
		}
		param := fmt.Sprintf("input[%d]", i)
		if h.responses == nil {
			return inference.NewUnsupportedError(param+".type", `this server does not store responses, so send the item itself, with "store": false`)
		}
		location, ok := parseItemID(itemID)
		if !ok {
			return newItemNotFoundError(param+".id", itemID)
		}
		if locations[i] = location; paramsByResponseID[location.responseID] == "" {
			paramsByResponseID[location.responseID], query.IDs = param+".id", append(query.IDs, location.responseID)
		}
		if !slices.Contains(query.Parts, location.part) {
			query.Parts = append(query.Parts, location.part)
		}
	}
	if len(locations) == 0 {
		return nil
	}
	records, err := h.loadRecords(w, query)
	if err != nil {
		failedID := getFailedResponseID(err)
		return convertStoreError(err, failedID, paramsByResponseID[failedID])
	}
	items := map[itemLocation]jsontext.Value{}
	for _, record := range records {
		for part, list := range record.Parts {
			for index, item := range splitJSONList(list, maxInputItems) {
				items[itemLocation{record.ID, part, index}] = item
			}
		}
	}
	expandedBytes := 0 // Many references can name one large item.
	for _, location := range locations {
		expandedBytes += len(items[location])
	}
	if err := httpio.ReserveBodyExtension(w, expandedBytes); err != nil {
		return err
	}
	if err := httpio.AcquireCPUSlot(w); err != nil {
		return err
	}
	for i := range t.input {
		location, isReference := locations[i]
		if !isReference {
			continue
		}
		itemID, _ := readItemReference(t.input[i])
		item := items[location]
		if item == nil || location.part == responsestore.PartOutput && gjson.GetBytes(item, "id").Str != itemID {
			return newItemNotFoundError(fmt.Sprintf("input[%d].id", i), itemID)
		}
		if err := httpio.ReserveJSONMemory(w, item); err != nil {
			return err
		}
		t.input[i], t.isExpanded = item, true
	}
	return nil
}

// save stores the turn with responseJSON, which must say "store": true. It does not depend on the client's connection.
func (t *turn) save(ctx context.Context, responseJSON []byte) error {
	record := newResponseRecord(responseJSON)
	record.Parts[responsestore.PartInput] = joinJSONList(t.input)
	// Each part is copied into its envelope.
	byteCount := 2 * (len(responseJSON) + len(record.Parts[responsestore.PartInput]))
	t.caller.Memory.ForceGrow(byteCount)
	defer t.caller.Memory.Shrink(byteCount)
	return t.store.Save(context.WithoutCancel(ctx), t.caller.Tenant, record)
}

// saveObject stores response if the request asks for that, and sets response.Store to the outcome.
func (t *turn) saveObject(response *responseObject) {
	if response.Store = t.shouldStore; t.shouldStore {
		responseJSON, err := json.Marshal(response)
		response.Store = err == nil && t.save(context.Background(), responseJSON) == nil
	}
}

// newResponseRecord returns the parts of a record that a response object determines.
func newResponseRecord(responseJSON []byte) responsestore.Record {
	fields := gjson.GetManyBytes(responseJSON, "id", previousResponseParam, "output")
	output := []byte("[]")
	if fields[2].IsArray() {
		output = []byte(fields[2].Raw)
	}
	withoutOutput, _ := sjson.SetRawBytes(responseJSON, "output", []byte("[]")) // It fails only for a malformed path.
	return responsestore.Record{
		ID: fields[0].Str, ParentID: fields[1].Str,
		Parts: map[responsestore.Part][]byte{responsestore.PartOutput: output, responsestore.PartResponse: withoutOutput},
	}
}
