package gateway

import (
	"encoding/json/v2"
	"errors"
	"fmt"
	"io"
	"strings"
	"time"

	"kvrelay/engine"
	"kvrelay/engine/httpworker"
	"kvrelay/internal/chat"
)

// taskTimeout is how long the banner waits for the first probe of a worker in passthrough mode.
const taskTimeout = time.Second

// A BannerRow is one line of the startup banner. A row without a Label continues the previous one.
type BannerRow struct{ Label, Value string }

// PrintBanner prints the served models, the server's URLs, extraRows and an example
// curl command. The server must have at least one model.
func (s *Server) PrintBanner(w io.Writer, extraRows ...BannerRow) {
	var modelNames []string
	models := s.models.listModels()
	for _, model := range models {
		modelNames = append(modelNames, model.names[0])
	}
	fmt.Fprintf(w, "\nkvrelay is serving %s\n\n", strings.Join(modelNames, ", "))
	apiURL, adminURL := s.apiListener.URL, s.adminListener.URL
	for _, row := range append([]BannerRow{{"API", apiURL + "/v1"}, {"dashboard", adminURL}, {"metrics", adminURL + "/metrics"}}, extraRows...) {
		fmt.Fprintf(w, "  %-9s %s\n", row.Label, row.Value)
	}

	quotedName, _ := json.Marshal(modelNames[0])
	headerArgument := ""
	if s.hasAPIKey {
		headerArgument = ` -H "Authorization: Bearer $OPENAI_API_KEY"`
	}
	var commands []string
	for _, path := range listExamplePaths(models[0]) {
		commands = append(commands, fmt.Sprintf("curl %s%s%s -d '{\"model\": %s, %s}'",
			apiURL, path, headerArgument, strings.ReplaceAll(string(quotedName), "'", `\u0027`), getExampleFields(path)))
	}
	fmt.Fprintf(w, "\n%s\n\n", strings.Join(commands, "\n# or, for an embedding model:\n"))
}

// listExamplePaths returns the path of model's task, or those of chat and embeddings if the task is unknown.
func listExamplePaths(model *servedModel) []string {
	if processor := model.metadata.Processor; processor != nil {
		if _, err := processor.RenderPrompt(chat.Conversation{}); errors.Is(err, chat.ErrNoTemplate) {
			return []string{engine.PathCompletions}
		}
		return []string{engine.PathChat}
	}
	if tasks := httpworker.WaitForTasks(model.pool, taskTimeout); len(tasks.Paths) > 0 {
		return tasks.Paths[:1]
	}
	return []string{engine.PathChat, engine.PathEmbeddings}
}

func getExampleFields(path string) string {
	const samplingFields = `, "max_tokens": 60, "temperature": 0`
	switch path {
	case engine.PathCompletions:
		return `"prompt": "A KV cache is"` + samplingFields
	case engine.PathEmbeddings:
		return `"input": "What is a KV cache?"`
	case engine.PathRerank:
		return `"query": "What is a KV cache?", "documents": ["It holds the keys and values of earlier tokens."]`
	}
	return `"messages": [{"role": "user", "content": "What is a KV cache?"}]` + samplingFields
}
