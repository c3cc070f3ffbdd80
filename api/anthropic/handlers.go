package anthropic

import (
	"cmp"
	"errors"
	"net/http"
	"slices"

	"kvrelay/api/httpio"
	"kvrelay/internal/inference"
)

// CreateMessage handles POST /v1/messages.
func (h *Handlers) CreateMessage(w *httpio.ResponseWriter, r *http.Request) error {
	body, model, err := h.decodeRequest(w, r)
	if err != nil {
		return err
	}
	if body.MaxTokens == nil {
		return inference.NewInvalidValueError("max_tokens", "is required")
	}
	req, err := inference.NewRequest(w.Caller(), model, body.buildOptions())
	if err != nil {
		return err
	}
	omittedTools, err := h.renderConversation(body, req.SetChat)
	if err != nil {
		return err
	}
	return httpio.Generate(w, r, h.service, req, &messageEncoder{
		writer: w, request: req, shouldOmitThinking: body.Thinking.isOmitted(),
		message: message{
			ID: "msg_" + w.GeneratedID(), Type: "message", Role: "assistant", Model: cmp.Or(body.Model, model.Names[0]), OmittedTools: omittedTools,
		},
	})
}

type tokenCount struct {
	InputTokens int `json:"input_tokens"`
}

// CountTokens handles POST /v1/messages/count_tokens. It accepts a prompt that exceeds the context length.
func (h *Handlers) CountTokens(w *httpio.ResponseWriter, r *http.Request) error {
	body, model, err := h.decodeRequest(w, r)
	if err != nil {
		return err
	}
	req, err := inference.NewRequest(w.Caller(), model, body.buildOptions())
	if err != nil {
		return err
	}
	var response tokenCount
	if _, err := h.renderConversation(body, func(chatRequest *inference.ChatRequest) (err error) {
		response.InputTokens, err = req.CountChatTokens(chatRequest)
		return err
	}); err != nil {
		return err
	}
	w.Caller().Grant.Job().ReleaseSlot()
	return w.WriteJSON(http.StatusOK, response)
}

func (h *Handlers) decodeRequest(w *httpio.ResponseWriter, r *http.Request) (*messagesRequest, *inference.ServedModel, error) {
	var body messagesRequest
	if err := h.decoder.DecodeRequest(w, r, &body); err != nil {
		return nil, nil, err
	}
	model, err := httpio.SelectModel(w, h.service, body.Model)
	if err != nil {
		return nil, nil, err
	}
	return &body, model, body.rejectUnsupported()
}

// renderConversation passes the conversation of body to render. Some templates accept a system message
// only at the start, so if the template fails, it renders the later ones as user text. Moving them
// to the start instead would change the prompt's prefix in every turn.
func (h *Handlers) renderConversation(body *messagesRequest, render func(*inference.ChatRequest) error) (omittedTools []string, err error) {
	hasInlineSystem := slices.ContainsFunc(body.Messages, func(message inputMessage) bool { return message.Role == "system" })
	for _, inlineSystemRole := range []string{"system", "user"} {
		var chatRequest *inference.ChatRequest
		if chatRequest, omittedTools, err = body.buildChatRequest(h.service.Now(), inlineSystemRole); err != nil {
			return nil, err
		}
		err = render(chatRequest)
		if renderErr, ok := errors.AsType[*inference.Error](err); !ok || renderErr.Code != "invalid_conversation" || !hasInlineSystem {
			break
		}
	}
	return omittedTools, err
}
