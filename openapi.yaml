openapi: 3.0.3
info:
  title: kvrelay
  version: "1"
  description: |
    OpenAI's completions, chat completions, responses and embeddings, Anthropic's messages, vLLM's sampling fields,
    tokenizer and rerank routes, and the admin listener's worker routes.
    In a request, null means absent. A field that is not listed is ignored, unless it would change
    the output: then it is rejected with a 400 that names it. Every response has an x-request-id header.
    It repeats the request's if that has 1 to 128 ASCII letters, digits or characters of `-_.:/+=@`, and is otherwise random.
  license:
    name: Apache-2.0
servers:
  - url: /
security:
  - apiKey: []
  - anthropicKey: []
  - {}

paths:
  /v1/completions:
    post:
      operationId: createCompletion
      summary: Continue one or more prompts
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/CompletionRequest"}
            example: {prompt: The capital of France is, max_tokens: 8}
      responses:
        "200":
          description: The completion, or its chunks if `stream` is true.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Completion"}
            text/event-stream:
              schema:
                allOf: [{$ref: "#/components/schemas/StreamEvent"}]
                description: Events whose data is a CompletionChunk, then `[DONE]` or an ErrorResponse.
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownModel"}
        "429": {$ref: "#/components/responses/OverLimit"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /v1/chat/completions:
    post:
      operationId: createChatCompletion
      summary: Generate the assistant's next message
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/ChatRequest"}
            example: {messages: [{role: user, content: Hello}], max_tokens: 8}
      responses:
        "200":
          description: The completion, or its chunks if `stream` is true.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/ChatCompletion"}
            text/event-stream:
              schema:
                allOf: [{$ref: "#/components/schemas/StreamEvent"}]
                description: Events whose data is a ChatCompletionChunk, then `[DONE]` or an ErrorResponse.
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownModel"}
        "429": {$ref: "#/components/responses/OverLimit"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /v1/responses:
    post:
      operationId: createResponse
      summary: Generate the assistant's next output items, and store them unless `store` is false
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/ResponseRequest"}
            example: {input: Hello, max_output_tokens: 8}
      responses:
        "200":
          description: The response, or its events if `stream` is true.
          content:
            application/json:
              schema:
                allOf:
                  - $ref: "#/components/schemas/Response"
                  - {type: object, anyOf: [{required: [usage, kvrelay]}, {required: [background]}]}
            text/event-stream:
              schema:
                allOf: [{$ref: "#/components/schemas/StreamEvent"}]
                description: Events named for their type, whose data is a ResponseEvent.
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownModel"}
        "429": {$ref: "#/components/responses/OverLimit"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /v1/embeddings:
    post:
      operationId: createEmbedding
      summary: Compute embeddings on an embedding model
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/EmbeddingRequest"}
            example: {input: [Hello, Goodbye]}
      responses:
        "200":
          description: One vector for each input, in order.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/EmbeddingList"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownModel"}
        "429": {$ref: "#/components/responses/OverLimit"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /v1/rerank:
    post:
      operationId: rerank
      summary: Rank documents by their relevance to a query
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/RerankRequest"}
            example: {query: capital of France, documents: [Rome is in Italy., Paris is the capital of France.]}
      responses:
        "200":
          description: The documents, most relevant first.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Ranking"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownModel"}
        "429": {$ref: "#/components/responses/OverLimit"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /v2/rerank:
    post:
      operationId: rerankV2
      summary: The same as /v1/rerank, for Cohere's v2 clients
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/RerankRequest"}
            example: {query: capital of France, documents: [Rome is in Italy., Paris is the capital of France.]}
      responses:
        "200":
          description: The documents, most relevant first.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Ranking"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownModel"}
        "429": {$ref: "#/components/responses/OverLimit"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /v1/responses/{id}:
    parameters:
      - &responseID {name: id, in: path, required: true, schema: {type: string}}
    get:
      operationId: getResponse
      summary: Retrieve a stored response, or stream a background one
      parameters:
        - {name: stream, in: query, schema: {type: boolean, default: false}}
        - {name: starting_after, in: query, schema: {type: integer, minimum: -1}, description: The sequence_number of the last event that the client has.}
      responses:
        "200":
          description: The response, or its events. Resume a stream that ends before the response does.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Response"}
            text/event-stream:
              schema: {$ref: "#/components/schemas/ResponseEvent"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownResponse"}
        "429": {$ref: "#/components/responses/OverLimit"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}
    delete:
      operationId: deleteResponse
      summary: Delete a stored response
      responses:
        "200":
          description: The response is deleted. Conversations that contain it cannot be continued.
          content:
            application/json:
              schema:
                type: object
                required: [id, object, deleted]
                properties:
                  id: {type: string}
                  object: {type: string, enum: [response]}
                  deleted: {type: boolean, enum: [true]}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownResponse"}
        "429": {$ref: "#/components/responses/OverLimit"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /v1/responses/{id}/cancel:
    parameters:
      - *responseID
    post:
      operationId: cancelResponse
      summary: Cancel a background response
      responses:
        "200":
          description: The cancelled response, or the unchanged one if it had ended.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Response"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownResponse"}
        "429": {$ref: "#/components/responses/OverLimit"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /v1/responses/{id}/input_items:
    parameters:
      - *responseID
    get:
      operationId: listInputItems
      summary: List the items that a stored response was generated from, including those of earlier turns
      parameters:
        - {name: limit, in: query, schema: {type: integer, minimum: 1, maximum: 100, default: 20}}
        - {name: order, in: query, schema: {type: string, enum: [asc, desc], default: desc}}
        - {name: after, in: query, schema: {type: string}, description: The last_id of the previous page.}
      responses:
        "200":
          description: One page of items.
          content:
            application/json:
              schema:
                type: object
                required: [object, data, first_id, last_id, has_more]
                properties:
                  object: {type: string, enum: [list]}
                  data:
                    type: array
                    items:
                      allOf:
                        - $ref: "#/components/schemas/InputItem"
                        - {type: object, required: [id, type, status]}
                  first_id: {type: string, nullable: true}
                  last_id: {type: string, nullable: true}
                  has_more: {type: boolean}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownResponse"}
        "429": {$ref: "#/components/responses/OverLimit"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /v1/messages:
    post:
      operationId: createMessage
      summary: Generate the assistant's next message, in Anthropic's format
      requestBody:
        required: true
        content:
          application/json:
            schema:
              allOf:
                - $ref: "#/components/schemas/AnthropicRequest"
                - {type: object, required: [max_tokens]}
            example: {messages: [{role: user, content: Hello}], max_tokens: 8}
      responses:
        "200":
          description: The message, or its events if `stream` is true.
          content:
            application/json:
              schema:
                allOf:
                  - $ref: "#/components/schemas/AnthropicMessage"
                  - {type: object, required: [kvrelay]}
            text/event-stream:
              schema:
                allOf: [{$ref: "#/components/schemas/StreamEvent"}]
                description: Events named for their type, whose data is an AnthropicEvent.
        default: {$ref: "#/components/responses/AnthropicFailure"}

  /v1/messages/count_tokens:
    post:
      operationId: countMessageTokens
      summary: Count the prompt tokens of a request in Anthropic's format
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/AnthropicRequest"}
            example: {messages: [{role: user, content: Hello}]}
      responses:
        "200":
          description: The count, which may exceed the context length.
          content:
            application/json:
              schema: {type: object, required: [input_tokens], properties: {input_tokens: {type: integer}}}
        default: {$ref: "#/components/responses/AnthropicFailure"}

  /v1/models:
    get:
      operationId: listModels
      summary: List every served model name
      responses:
        "200":
          description: The models.
          content:
            application/json:
              schema:
                description: The second format applies if the request has an anthropic-version header.
                oneOf: [{$ref: "#/components/schemas/ModelList"}, {$ref: "#/components/schemas/AnthropicModelList"}]
        "401": {$ref: "#/components/responses/Unauthorized"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /v1/models/{id}:
    get:
      operationId: getModel
      summary: Describe one model
      parameters:
        - name: id
          in: path
          required: true
          description: The model name. Percent-encoding its slashes is optional.
          schema: {type: string}
      responses:
        "200":
          description: The model.
          content:
            application/json:
              schema:
                description: The second format applies if the request has an anthropic-version header.
                oneOf: [{$ref: "#/components/schemas/Model"}, {$ref: "#/components/schemas/AnthropicModel"}]
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownModel"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /tokenize:
    post:
      operationId: tokenize
      summary: Get the token ids of a prompt or a conversation
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/TokenizeRequest"}
            example: {prompt: Hello}
      responses:
        "200":
          description: The prompt's token ids, as a completion request would use them. They may exceed the context length.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Tokenized"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownModel"}
        "429": {$ref: "#/components/responses/OverLimit"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /detokenize:
    post:
      operationId: detokenize
      summary: Decode token ids to text
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/DetokenizeRequest"}
            example: {tokens: [72, 105]}
      responses:
        "200":
          description: The text, special tokens included.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/Detokenized"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownModel"}
        "429": {$ref: "#/components/responses/OverLimit"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /tokenizer_info:
    get:
      operationId: getTokenizerInfo
      summary: Describe a model's tokenizer
      parameters:
        - name: model
          in: query
          schema: {$ref: "#/components/schemas/ModelName"}
      responses:
        "200":
          description: The tokenizer's BOS, EOS and padding tokens, and its chat template.
          content:
            application/json:
              schema: {$ref: "#/components/schemas/TokenizerInfo"}
        "400": {$ref: "#/components/responses/Invalid"}
        "401": {$ref: "#/components/responses/Unauthorized"}
        "404": {$ref: "#/components/responses/UnknownModel"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /health:
    get:
      operationId: getHealth
      summary: Check that the process is alive
      security: []
      responses:
        "200": {$ref: "#/components/responses/OK"}
        default: {$ref: "#/components/responses/Failure"}

  /ready:
    get:
      operationId: getReadiness
      summary: Check that the server has loaded and is not draining
      security: []
      responses:
        "200": {$ref: "#/components/responses/OK"}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /openapi.yaml:
    get:
      operationId: getOpenAPI
      summary: Get this document
      security: []
      responses:
        "200":
          description: This document.
          content:
            application/yaml: {}
        "503": {$ref: "#/components/responses/Unavailable"}
        default: {$ref: "#/components/responses/Failure"}

  /workers:
    servers: &adminServers
      - {url: "http://127.0.0.1:8001", description: The admin listener.}
    get:
      operationId: listWorkers
      summary: List the workers of all models, as this gateway observes them
      security: &adminSecurity [{adminKey: []}, {}]
      responses:
        "200": {$ref: "#/components/responses/Workers"}
        default: {$ref: "#/components/responses/AdminFailure"}

  /workers/{worker}/drain:
    servers: *adminServers
    parameters:
      - {name: worker, in: path, required: true, schema: {type: string}, description: A worker's address or name.}
      - {name: model, in: query, schema: {type: string}, description: Selects among models that have a worker with that name.}
    put:
      operationId: drainWorker
      summary: Send no new request from this gateway to a worker, and let its running ones finish
      security: *adminSecurity
      parameters:
        - {name: force, in: query, schema: {type: boolean, default: false}, description: Also drain a model's last worker in service.}
      responses:
        "200": {$ref: "#/components/responses/Workers"}
        default: {$ref: "#/components/responses/AdminFailure"}
    delete:
      operationId: undrainWorker
      summary: Return a drained worker to service
      security: *adminSecurity
      responses:
        "200": {$ref: "#/components/responses/Workers"}
        default: {$ref: "#/components/responses/AdminFailure"}

components:
  securitySchemes:
    adminKey:
      type: http
      scheme: bearer
      description: The --admin-key. If there is none, only a loopback client may drain or undrain a worker.
    apiKey:
      type: http
      scheme: bearer
      description: Required if the server is configured with API keys.
    anthropicKey:
      type: apiKey
      in: header
      name: x-api-key
      description: The same keys, in the header of Anthropic's clients.

  responses:
    Workers:
      description: All workers, or after a change the affected one, with an item for each model that it serves.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/WorkerList"}
    AdminFailure:
      description: The request failed. The body is plain text for a wrong admin key (401) or a disallowed Origin or Host (403).
      content:
        text/plain: {}
        application/json:
          schema:
            type: object
            required: [error]
            properties:
              error:
                type: object
                required: [code, message]
                properties:
                  code: {type: string, enum: [invalid_value, admin_key_required, worker_not_found, ambiguous_worker, last_worker]}
                  message: {type: string}
    AnthropicFailure:
      description: Any error, with the status that it has on the other routes.
      content:
        application/json:
          schema: {$ref: "#/components/schemas/AnthropicError"}
    OK:
      description: The check passed.
      content:
        application/json:
          schema:
            type: object
            required: [status]
            properties:
              status: {type: string, enum: [ok]}
    Invalid:
      description: The request is malformed, uses an unsupported feature, or exceeds a limit.
      content: &error
        application/json:
          schema: {$ref: "#/components/schemas/ErrorResponse"}
    Unauthorized:
      description: The API key is missing or invalid.
      content: *error
    UnknownModel:
      description: No model has that name.
      content: *error
    UnknownResponse:
      description: The tenant has no such response, or an earlier turn that the request needs is missing.
      content: *error
    Unavailable:
      description: The server is loading, saturated or stopping.
      headers: &retry
        Retry-After:
          required: true
          schema: {type: integer}
      content: *error
    OverLimit:
      description: The tenant has exceeded one of its limits.
      headers: *retry
      content: *error
    Failure:
      description: A disallowed Origin or Host (403), a body read timeout (408), an oversized body (413), or an internal error (500).
      content: *error

  schemas:
    WorkerList:
      type: object
      required: [workers]
      properties:
        workers:
          type: array
          items:
            type: object
            additionalProperties: false
            required: [model, name, pool, address, health, load, running, waiting, fingerprint, namespace, store, block_size, context_length, drained, idle]
            properties:
              model: {type: string}
              name: {type: string, description: Unique within the model on this gateway.}
              pool: {type: string, enum: [prefill, decode, both]}
              address: {type: string, description: "HOST:PORT, or empty for an engine in the gateway's process."}
              health: {type: string, enum: [healthy, failing, drained, leaving, draining, stuck, down, refused]}
              error: {type: string, description: Why the worker is down or refused.}
              load: {type: integer, description: This gateway's sequences on the worker.}
              running: {type: integer, description: The running sequences in the worker's latest report.}
              waiting: {type: integer, description: The waiting sequences in that report.}
              fingerprint: {type: string, description: The system_fingerprint of its responses; empty before its first report.}
              namespace: {type: string, description: Workers share KV blocks only within one namespace.}
              store: {type: string, description: "The state of its KV store: up, down or private; empty before its first report."}
              block_size: {type: integer}
              context_length: {type: integer}
              drained: {type: boolean}
              idle: {type: boolean, description: It runs no sequence of any gateway.}

    # Requests

    ModelName:
      type: string
      nullable: true
      description: Optional if the server has one model.

    TokenID: {type: integer, format: int32, minimum: 0}

    GenerationFields:
      type: object
      properties:
        model: {$ref: "#/components/schemas/ModelName"}
        max_tokens:
          type: integer
          nullable: true
          minimum: 0
          description: By default 16 for completions, and otherwise the model's max_new_tokens or the remaining context length. Only completions allow 0.
        max_completion_tokens: {type: integer, nullable: true, minimum: 0, description: Overrides max_tokens.}
        max_output_tokens: {type: integer, nullable: true, minimum: 0, description: Overrides max_tokens and max_completion_tokens.}
        structured_outputs:
          type: object
          nullable: true
          description: Constrains the output. Exactly one of json, json_object, regex and choice is required.
          properties:
            json: {nullable: true, description: A JSON schema or a string that holds one.}
            json_object: {type: boolean, nullable: true}
            regex: {type: string, nullable: true, description: A pattern in Python's syntax that the whole content matches.}
            choice: {type: array, nullable: true, minItems: 1, items: {type: string}}
            disable_any_whitespace: {type: boolean, nullable: true, default: false}
        guided_json: {nullable: true, description: Same as structured_outputs.json.}
        json_schema: {nullable: true, description: Same as structured_outputs.json.}
        guided_regex: {type: string, nullable: true, description: Same as structured_outputs.regex.}
        regex: {type: string, nullable: true, description: Same as structured_outputs.regex.}
        guided_choice: {type: array, nullable: true, minItems: 1, items: {type: string}, description: Same as structured_outputs.choice.}
        min_tokens: {type: integer, nullable: true, minimum: 0, description: Number of tokens to generate before a stop token can be sampled.}
        "n": {type: integer, nullable: true, minimum: 1, maximum: 128, default: 1}
        best_of: {type: integer, nullable: true, description: Rejected if greater than n.}
        stop:
          nullable: true
          oneOf:
            - {type: string, maxLength: 1024}
            - {type: array, maxItems: 256, items: {type: string, maxLength: 1024}}
        stop_token_ids: {type: array, nullable: true, maxItems: 256, items: {$ref: "#/components/schemas/TokenID"}}
        ignore_eos: {type: boolean, nullable: true, default: false}
        include_stop_str_in_output: {type: boolean, nullable: true, default: false}
        no_stop_trim: {type: boolean, nullable: true, default: false, description: The same as include_stop_str_in_output.}
        allowed_token_ids: {type: array, nullable: true, minItems: 1, maxItems: 16384, items: {$ref: "#/components/schemas/TokenID"}}
        bad_words: {type: array, nullable: true, maxItems: 128, items: {type: string, maxLength: 1024}}
        truncate_prompt_tokens: {type: integer, nullable: true, minimum: -1, description: "The number of prompt tokens to keep, or -1 for as many as fit. 0 is rejected."}
        truncation_side: {type: string, nullable: true, enum: [left, right], default: left}
        seed: {type: integer, nullable: true, description: "A signed or unsigned 64-bit integer. Random by default."}
        temperature: {type: number, nullable: true, minimum: 0, maximum: 2, description: "Default: the model's, or 1."}
        top_p: {type: number, nullable: true, minimum: 0, maximum: 1, description: "Default: the model's, or 1."}
        top_k: {type: integer, nullable: true, minimum: -1, description: "0 and -1 disable it. Default: the model's, or disabled."}
        min_p: {type: number, nullable: true, minimum: 0, maximum: 1, description: "Default: the model's, or 0."}
        frequency_penalty: {type: number, nullable: true, minimum: -2, maximum: 2, description: "Default: the model's, or 0."}
        presence_penalty: {type: number, nullable: true, minimum: -2, maximum: 2, description: "Default: the model's, or 0."}
        repetition_penalty: {type: number, nullable: true, minimum: 0.01, maximum: 100, description: "Default: the model's, or 1."}
        logit_bias:
          type: object
          nullable: true
          maxProperties: 16384
          description: Keyed by token id.
          additionalProperties: {type: number, minimum: -100, maximum: 100}
        cache_salt:
          type: string
          nullable: true
          maxLength: 1024
          description: Requests share cached blocks only if their API key and salt are equal.
        stream: {type: boolean, nullable: true, default: false}
        stream_options:
          type: object
          nullable: true
          properties:
            include_usage: {type: boolean, nullable: true, default: false}
            continuous_usage_stats: {type: boolean, nullable: true, default: false, description: "With include_usage, every chunk has usage."}

    TokenOutputFields:
      type: object
      properties:
        return_token_ids: {type: boolean, nullable: true, default: false}
        prompt_logprobs: {type: integer, nullable: true, minimum: 0, maximum: 20, description: Rejected with stream.}

    ReasoningEffort: {type: string, nullable: true, enum: [none, minimal, low, medium, high, xhigh, max]}

    ThinkingBudget: {type: integer, nullable: true, minimum: -1, description: The maximum number of reasoning tokens. -1 is unlimited.}

    ReasoningFields:
      type: object
      properties:
        reasoning_effort: {$ref: "#/components/schemas/ReasoningEffort"}
        enable_thinking: {type: boolean, nullable: true}
        include_reasoning: {type: boolean, nullable: true, default: true}
        thinking_token_budget: {$ref: "#/components/schemas/ThinkingBudget"}
        thinking_budget: {$ref: "#/components/schemas/ThinkingBudget"}
        thinking_budget_tokens: {$ref: "#/components/schemas/ThinkingBudget"}
        reasoning:
          type: object
          nullable: true
          properties:
            effort: {$ref: "#/components/schemas/ReasoningEffort"}
            max_tokens: {$ref: "#/components/schemas/ThinkingBudget"}
            enabled: {type: boolean, nullable: true}
            exclude: {type: boolean, nullable: true, default: false}
            context: {type: string, nullable: true, enum: [auto, current_turn, all_turns, null]}
        thinking:
          type: object
          nullable: true
          properties:
            type: {type: string, enum: [enabled, adaptive, disabled]}
            budget_tokens: {$ref: "#/components/schemas/ThinkingBudget"}

    TokenIDs: {type: array, items: {$ref: "#/components/schemas/TokenID"}, description: Present only with return_token_ids.}

    PromptLogprobs:
      type: array
      description: One entry for each prompt token, keyed by token id. The first is null.
      items:
        type: object
        nullable: true
        additionalProperties:
          type: object
          required: [logprob, rank, decoded_token]
          properties:
            logprob: {type: number}
            rank: {type: integer}
            decoded_token: {type: string}

    CompletionRequest:
      allOf:
        - $ref: "#/components/schemas/GenerationFields"
        - $ref: "#/components/schemas/TokenOutputFields"
        - type: object
          required: [prompt]
          properties:
            prompt:
              description: Special tokens in text are parsed. Token ids are used unchanged. Each prompt needs at least one token; the BOS token counts.
              oneOf:
                - {type: string}
                - {type: array, minItems: 1, maxItems: 2048, items: {type: string}}
                - {type: array, minItems: 1, items: {$ref: "#/components/schemas/TokenID"}}
                - type: array
                  minItems: 1
                  maxItems: 2048
                  items: {type: array, minItems: 1, items: {$ref: "#/components/schemas/TokenID"}}
            logprobs: {type: integer, nullable: true, minimum: 0, maximum: 20}
            echo: {type: boolean, nullable: true, default: false}
            add_special_tokens: {type: boolean, nullable: true, default: true}

    ChatRequest:
      allOf:
        - $ref: "#/components/schemas/GenerationFields"
        - $ref: "#/components/schemas/TokenOutputFields"
        - $ref: "#/components/schemas/ReasoningFields"
        - $ref: "#/components/schemas/ConversationFields"
        - type: object
          required: [messages]
          properties:
            logprobs: {type: boolean, nullable: true, default: false}
            top_logprobs: {type: integer, nullable: true, minimum: 0, maximum: 20}
            prediction:
              type: object
              nullable: true
              description: Text that the answer is expected to resemble. It only saves time.
              required: [type, content]
              properties:
                type: {type: string, enum: [content]}
                content:
                  oneOf:
                    - type: string
                    - type: array
                      items:
                        type: object
                        required: [type, text]
                        properties:
                          type: {type: string, enum: [text]}
                          text: {type: string}
            response_format:
              type: object
              nullable: true
              required: [type]
              properties:
                type: {type: string, enum: [text, json_object, json_schema]}
                json_schema: {$ref: "#/components/schemas/SchemaFormat"}

    SchemaFormat:
      type: object
      nullable: true
      properties:
        name: {type: string, nullable: true}
        description: {type: string, nullable: true}
        schema:
          type: object
          nullable: true
          description: Required for json_schema, and rejected for other types. A keyword that cannot be enforced causes a 400.
        strict: {type: boolean, nullable: true, description: The schema is enforced regardless of this value.}

    Function:
      type: object
      required: [name]
      properties:
        name: {type: string, minLength: 1, maxLength: 128, pattern: '^[^"\\\x00-\x1f]+$'}
        description: {type: string, nullable: true}
        parameters: {type: object, nullable: true, description: A JSON Schema of an object.}
        strict: {type: boolean, nullable: true, default: false, description: Arguments always follow the schema.}

    FunctionType: {type: string, enum: [function]}

    ToolMode: {type: string, enum: [none, auto, required]}

    ConversationFields:
      type: object
      properties:
        messages: {type: array, minItems: 1, maxItems: 10000, items: {$ref: "#/components/schemas/Message"}}
        tools:
          type: array
          nullable: true
          maxItems: 1024
          items:
            type: object
            required: [type, function]
            properties:
              type: {$ref: "#/components/schemas/FunctionType"}
              function: {$ref: "#/components/schemas/Function"}
        tool_choice:
          nullable: true
          oneOf:
            - $ref: "#/components/schemas/ToolMode"
            - type: object
              required: [type, function]
              properties:
                type: {$ref: "#/components/schemas/FunctionType"}
                function: {type: object, required: [name], properties: {name: {type: string}}}
        parallel_tool_calls: {type: boolean, nullable: true, default: true}
        chat_template_kwargs: {type: object, nullable: true, description: Additional variables for the chat template.}
        add_generation_prompt: {type: boolean, nullable: true, description: Ends the prompt with the header of a new assistant message. By default true unless continue_final_message is set.}
        continue_final_message: {type: boolean, nullable: true, description: Ends the prompt inside the final message.}
        add_special_tokens:
          type: boolean
          nullable: true
          description: By default false for messages, where true adds the BOS token if the template did not.

    Message:
      type: object
      required: [role]
      anyOf:
        - properties: {role: {enum: [assistant]}}
        - {required: [content], properties: {content: {oneOf: [{type: string}, {type: array, items: {}}]}}}
      properties:
        role: {type: string, enum: [system, developer, user, assistant, tool]}
        content: {$ref: "#/components/schemas/Content"}
        name: {type: string, nullable: true}
        reasoning: {type: string, nullable: true}
        reasoning_content: {type: string, nullable: true}
        tool_call_id: {type: string, nullable: true}
        tool_calls:
          type: array
          nullable: true
          items:
            type: object
            required: [function]
            properties:
              id: {type: string}
              type: {type: string, enum: [function]}
              function:
                type: object
                required: [name]
                properties:
                  name: {type: string, minLength: 1}
                  arguments: {type: string}

    Content:
      nullable: true
      description: Required, except in an assistant chat message and in a reasoning item. Parts are joined with newlines.
      oneOf:
        - {type: string}
        - type: array
          items:
            oneOf:
              - type: object
                required: [type, text]
                properties:
                  type: {type: string, enum: [text, input_text, output_text, reasoning_text, summary_text]}
                  text: {type: string}
              - type: object
                required: [type, refusal]
                properties:
                  type: {type: string, enum: [refusal]}
                  refusal: {type: string}

    ResponseRequest:
      description: Rejects conversation, logprobs and an n above 1.
      allOf:
        - $ref: "#/components/schemas/GenerationFields"
        - $ref: "#/components/schemas/ReasoningFields"
        - type: object
          anyOf: [{required: [input]}, {required: [previous_response_id]}]
          properties:
            input:
              description: May be empty only with previous_response_id.
              oneOf:
                - {type: string}
                - {type: array, maxItems: 10000, items: {$ref: "#/components/schemas/InputItem"}}
            previous_response_id: {type: string, nullable: true, description: A stored response whose conversation precedes the input.}
            store: {type: boolean, nullable: true, default: true}
            background: {type: boolean, nullable: true, default: false, description: Run without the client. Needs store.}
            instructions: {type: string, nullable: true}
            tools: {type: array, nullable: true, maxItems: 1024, items: {anyOf: [{$ref: "#/components/schemas/ResponseTool"}, {$ref: "#/components/schemas/BuiltInTool"}]}}
            tool_choice: {$ref: "#/components/schemas/ResponseToolChoice"}
            parallel_tool_calls: {type: boolean, nullable: true, default: true}
            text: {$ref: "#/components/schemas/TextConfig"}
            metadata: {type: object, nullable: true, additionalProperties: {type: string}}
            chat_template_kwargs: {type: object, nullable: true}

    InputItem:
      anyOf:
        - type: object
          required: [role, content]
          properties:
            type: {type: string, enum: [message]}
            role: {type: string, enum: [system, developer, user, assistant]}
            content: {$ref: "#/components/schemas/Content"}
        - type: object
          required: [type]
          properties:
            type: {type: string, enum: [reasoning]}
            content: {$ref: "#/components/schemas/Content"}
        - type: object
          required: [type, name]
          properties:
            type: {type: string, enum: [function_call, custom_tool_call]}
            call_id: {type: string}
            namespace: {type: string, nullable: true}
            name: {type: string, minLength: 1}
            arguments: {type: string, description: Of a function call.}
            input: {type: string, description: Of a custom tool call.}
        - type: object
          required: [type, tools]
          properties:
            type: {type: string, enum: [additional_tools]}
            tools: {type: array, items: {type: object}, description: More elements of the request's tools.}
        - type: object
          required: [type, content]
          properties:
            type: {type: string, enum: [agent_message]}
            content: {type: array, items: {type: object}, description: Text and encrypted_content parts. Both are read as plain text.}
        - type: object
          required: [id]
          properties:
            type: {type: string, nullable: true, enum: [item_reference, null]}
            id: {type: string, description: An item of a stored response.}
        - type: object
          required: [type, output]
          properties:
            type: {type: string, enum: [function_call_output, custom_tool_call_output]}
            call_id: {type: string}
            output: {$ref: "#/components/schemas/Content"}

    ResponseTool:
      oneOf:
        - $ref: "#/components/schemas/CallableTool"
        - type: object
          required: [type, name, tools]
          properties:
            type: {type: string, enum: [namespace]}
            name: {type: string, minLength: 1}
            description: {type: string}
            tools: {type: array, items: {$ref: "#/components/schemas/CallableTool"}}

    CallableTool:
      oneOf:
        - allOf:
            - $ref: "#/components/schemas/Function"
            - {type: object, required: [type], properties: {type: {$ref: "#/components/schemas/FunctionType"}}}
        - type: object
          required: [type, name]
          properties:
            type: {type: string, enum: [custom]}
            name: {type: string, minLength: 1}
            description: {type: string, nullable: true}
            format:
              type: object
              required: [type]
              description: A Lark grammar is shown to the model but not enforced, so the response reports it as text.
              properties:
                type: {type: string, enum: [text, grammar]}
                syntax: {type: string, enum: [lark, regex]}
                definition: {type: string}

    BuiltInTool:
      description: Accepted, but neither offered to the model nor listed in the response.
      type: object
      required: [type]
      properties:
        type:
          type: string
          pattern: ^(web_search|file_search|code_interpreter|image_generation|mcp|computer|tool_search|programmatic_tool_calling|clock|shell|local_shell|apply_patch)(_.*)?$

    ResponseToolChoice:
      nullable: true
      oneOf:
        - $ref: "#/components/schemas/ToolMode"
        - type: object
          required: [type, name]
          properties:
            type: {type: string, enum: [function, custom]}
            name: {type: string}
            namespace: {type: string}

    TextConfig:
      type: object
      nullable: true
      properties:
        format:
          nullable: true
          allOf:
            - $ref: "#/components/schemas/SchemaFormat"
            - {type: object, nullable: true, properties: {type: {type: string, enum: [text, json_object, json_schema]}}}
        verbosity: {type: string, nullable: true, enum: [low, medium, high, null], description: Has no effect; a response reports medium.}

    TokenizeRequest:
      description: Either prompt or messages.
      allOf:
        - $ref: "#/components/schemas/ConversationFields"
        - $ref: "#/components/schemas/ReasoningFields"
        - type: object
          properties:
            model: {$ref: "#/components/schemas/ModelName"}
            prompt: {type: string, nullable: true}
            return_token_strs: {type: boolean, nullable: true, default: false}

    DetokenizeRequest:
      type: object
      required: [tokens]
      properties:
        model: {$ref: "#/components/schemas/ModelName"}
        tokens: {type: array, maxItems: 1048576, items: {$ref: "#/components/schemas/TokenID"}}

    PoolingFields:
      type: object
      description: The fields from truncate_prompt_tokens on need vLLM workers.
      properties:
        model: {$ref: "#/components/schemas/ModelName"}
        cache_salt: {type: string, nullable: true, maxLength: 1024}
        truncate_prompt_tokens: {type: integer, nullable: true, minimum: -1, description: "Truncates each input to this length; -1 is the context length."}
        truncation_side: {type: string, nullable: true, enum: [left, right, null]}
        add_special_tokens: {type: boolean, nullable: true}
        use_activation: {type: boolean, nullable: true, description: "false returns unnormalized vectors, or logits as scores."}

    EmbeddingRequest:
      allOf:
        - $ref: "#/components/schemas/PoolingFields"
        - type: object
          required: [input]
          properties:
            input:
              oneOf:
                - {type: string, minLength: 1}
                - {type: array, minItems: 1, maxItems: 2048, items: {type: string, minLength: 1}}
                - {type: array, minItems: 1, items: {$ref: "#/components/schemas/TokenID"}}
                - {type: array, minItems: 1, maxItems: 2048, items: {type: array, minItems: 1, items: {$ref: "#/components/schemas/TokenID"}}}
            encoding_format: {type: string, nullable: true, enum: [float, base64, null], default: float}
            dimensions: {type: integer, nullable: true, minimum: 1, description: A worker that cannot shorten its vectors causes a 400.}

    RerankRequest:
      allOf:
        - $ref: "#/components/schemas/PoolingFields"
        - type: object
          required: [query, documents]
          properties:
            query: {type: string, minLength: 1}
            documents:
              oneOf:
                - $ref: "#/components/schemas/RerankDocument"
                - {type: array, minItems: 1, maxItems: 2048, items: {$ref: "#/components/schemas/RerankDocument"}}
            top_n: {type: integer, nullable: true, minimum: 0, default: 0, description: 0 returns all documents.}
            return_documents: {type: boolean, nullable: true, default: true}
            instruction: {type: string, nullable: true, description: Needs vLLM workers.}
            max_tokens_per_query: {type: integer, nullable: true, minimum: 0, description: Needs vLLM workers.}
            max_tokens_per_doc: {type: integer, nullable: true, minimum: 0, description: Needs vLLM workers.}

    RerankDocument:
      oneOf:
        - type: string
        - {type: object, required: [text], additionalProperties: false, properties: {text: {type: string}}}

    # Responses

    PoolingSummary:
      type: object
      required: [model, system_fingerprint, usage, kvrelay]
      properties:
        model: {type: string}
        system_fingerprint: {$ref: "#/components/schemas/SystemFingerprint"}
        usage:
          type: object
          required: [prompt_tokens, total_tokens]
          properties:
            prompt_tokens: {type: integer}
            total_tokens: {type: integer}
        kvrelay: {$ref: "#/components/schemas/Provenance"}

    EmbeddingList:
      allOf:
        - $ref: "#/components/schemas/PoolingSummary"
        - type: object
          required: [object, data]
          properties:
            object: {type: string, enum: [list]}
            data:
              type: array
              items:
                type: object
                required: [object, index, embedding]
                properties:
                  object: {type: string, enum: [embedding]}
                  index: {type: integer}
                  embedding:
                    oneOf:
                      - {type: array, items: {type: number}}
                      - {type: string, description: Little-endian float32 values in base64.}

    Ranking:
      allOf:
        - $ref: "#/components/schemas/PoolingSummary"
        - type: object
          required: [id, results]
          properties:
            id: {type: string}
            results:
              type: array
              items:
                type: object
                required: [index, relevance_score]
                properties:
                  index: {type: integer}
                  relevance_score: {type: number}
                  document: {type: object, required: [text], properties: {text: {type: string}}}

    StreamEvent:
      type: object
      description: One server-sent event.
      required: [data]
      properties:
        event: {type: string}
        data: {type: string}

    SystemFingerprint:
      type: string
      description: >-
        Identifies the weights, quantization, tokenizer and engine versions of the workers that generated the output.
        On the native engine, equal requests with equal seeds and fingerprints produce identical output.

    AnswerFields:
      type: object
      required: [id, created, model]
      properties:
        id: {type: string}
        created: {type: integer, description: Unix seconds.}
        model: {type: string}
        system_fingerprint: {$ref: "#/components/schemas/SystemFingerprint"}
        usage: {$ref: "#/components/schemas/Usage"}
        kvrelay: {$ref: "#/components/schemas/Provenance"}

    Completion:
      allOf:
        - $ref: "#/components/schemas/CompletionChunk"
        - {type: object, required: [usage, kvrelay]}

    CompletionChunk:
      allOf:
        - $ref: "#/components/schemas/AnswerFields"
        - type: object
          required: [object, choices]
          properties:
            object: {type: string, enum: [text_completion]}
            choices:
              type: array
              items:
                type: object
                required: [index, text, logprobs, finish_reason]
                properties:
                  index: {type: integer, description: "The prompt index times n, plus the choice index."}
                  text: {type: string}
                  logprobs: {$ref: "#/components/schemas/CompletionLogprobs"}
                  prompt_token_ids: {$ref: "#/components/schemas/TokenIDs"}
                  prompt_logprobs: {$ref: "#/components/schemas/PromptLogprobs"}
                  finish_reason: {$ref: "#/components/schemas/FinishReason"}
                  token_ids: {$ref: "#/components/schemas/TokenIDs"}

    CompletionLogprobs:
      type: object
      nullable: true
      description: One entry for each token. The first token of an echoed prompt has nulls.
      required: [tokens, token_logprobs, top_logprobs, text_offset]
      properties:
        tokens: {type: array, items: {type: string}}
        token_logprobs: {type: array, items: {type: number, nullable: true}}
        top_logprobs: {type: array, items: {type: object, nullable: true, additionalProperties: {type: number}}}
        text_offset: {type: array, items: {type: integer}, description: In characters of the choice's text.}

    ChatCompletion:
      allOf:
        - $ref: "#/components/schemas/AnswerFields"
        - type: object
          required: [object, choices, usage, kvrelay]
          properties:
            object: {type: string, enum: [chat.completion]}
            prompt_token_ids: {$ref: "#/components/schemas/TokenIDs"}
            prompt_logprobs: {$ref: "#/components/schemas/PromptLogprobs"}
            choices:
              type: array
              items:
                type: object
                required: [index, message, logprobs, finish_reason]
                properties:
                  index: {type: integer}
                  message:
                    type: object
                    required: [role, content, refusal]
                    properties:
                      role: {type: string, enum: [assistant]}
                      content: {type: string, nullable: true, description: Null if there are only tool calls.}
                      reasoning: {type: string}
                      reasoning_content: {type: string, description: The same as reasoning.}
                      tool_calls:
                        type: array
                        items:
                          allOf:
                            - $ref: "#/components/schemas/ToolCallFields"
                            - type: object
                              required: [id, type]
                              properties:
                                function: {type: object, required: [name]}
                      refusal: {type: string, nullable: true}
                  logprobs: {$ref: "#/components/schemas/ChatLogprobs"}
                  finish_reason: {$ref: "#/components/schemas/FinishReason"}
                  token_ids: {$ref: "#/components/schemas/TokenIDs"}

    ChatCompletionChunk:
      allOf:
        - $ref: "#/components/schemas/AnswerFields"
        - type: object
          required: [object, choices]
          properties:
            object: {type: string, enum: [chat.completion.chunk]}
            prompt_token_ids: {$ref: "#/components/schemas/TokenIDs"}
            prompt_logprobs: {$ref: "#/components/schemas/PromptLogprobs"}
            choices:
              type: array
              items:
                type: object
                required: [index, delta, logprobs, finish_reason]
                properties:
                  index: {type: integer}
                  delta:
                    type: object
                    properties:
                      role: {type: string, enum: [assistant]}
                      content: {type: string}
                      reasoning: {type: string}
                      reasoning_content: {type: string, description: The same as reasoning.}
                      tool_calls:
                        type: array
                        description: The id, type and name appear only in a tool call's first chunk.
                        items:
                          allOf:
                            - $ref: "#/components/schemas/ToolCallFields"
                            - {type: object, required: [index], properties: {index: {type: integer}}}
                  logprobs: {$ref: "#/components/schemas/ChatLogprobs"}
                  finish_reason: {$ref: "#/components/schemas/FinishReason"}
                  token_ids: {$ref: "#/components/schemas/TokenIDs"}

    ToolCallFields:
      type: object
      required: [function]
      properties:
        id: {type: string}
        type: {$ref: "#/components/schemas/FunctionType"}
        function:
          type: object
          required: [arguments]
          properties:
            name: {type: string}
            arguments: {type: string, description: "JSON as the model generated it, which may be truncated or invalid."}

    ChatLogprobs:
      type: object
      nullable: true
      required: [content, refusal]
      properties:
        content:
          type: array
          items:
            allOf:
              - $ref: "#/components/schemas/ChatCandidate"
              - type: object
                required: [top_logprobs]
                properties:
                  top_logprobs: {type: array, items: {$ref: "#/components/schemas/ChatCandidate"}}
        refusal: {type: array, nullable: true, items: {}, description: Always null.}

    ChatCandidate:
      type: object
      required: [token, logprob, bytes]
      properties:
        token: {type: string}
        logprob: {type: number}
        bytes: {type: array, items: {type: integer, minimum: 0, maximum: 255}}

    FinishReason:
      type: string
      nullable: true
      enum: [stop, length, tool_calls, null]
      description: Null only in a chunk before the choice's last.

    Usage:
      type: object
      nullable: true
      description: Present in a stream only with include_usage, and null until the last chunk unless continuous_usage_stats is set.
      required: [prompt_tokens, completion_tokens, total_tokens, prompt_tokens_details]
      properties:
        prompt_tokens: {type: integer}
        completion_tokens: {type: integer}
        total_tokens: {type: integer}
        prompt_tokens_details:
          type: object
          required: [cached_tokens]
          properties:
            cached_tokens: {type: integer, description: Prompt tokens that earlier requests had computed.}
        completion_tokens_details:
          allOf:
            - $ref: "#/components/schemas/OutputDetails"
            - type: object
              properties:
                accepted_prediction_tokens: {type: integer, description: Tokens that speculative decoding proposed and accepted. It may differ between runs.}
                rejected_prediction_tokens: {type: integer, description: Tokens that it proposed and discarded. They are not part of completion_tokens.}

    OutputDetails:
      type: object
      required: [reasoning_tokens]
      properties:
        reasoning_tokens: {type: integer}

    Response:
      type: object
      required:
        [id, object, created_at, model, status, error, incomplete_details, output,
         instructions, metadata, parallel_tool_calls, temperature, text, tool_choice, tools, top_p]
      properties:
        id: {type: string}
        object: {type: string, enum: [response]}
        created_at: {type: integer, description: Unix seconds.}
        model: {type: string}
        system_fingerprint: {$ref: "#/components/schemas/SystemFingerprint"}
        background: {type: boolean}
        status: {type: string, enum: [queued, in_progress, completed, incomplete, failed, cancelled]}
        error:
          type: object
          nullable: true
          description: Null unless a background response has failed.
          required: [code, message]
          properties:
            code: {type: string, enum: [server_error, rate_limit_exceeded, invalid_prompt]}
            message: {type: string}
        incomplete_details:
          type: object
          nullable: true
          required: [reason]
          properties:
            reason: {type: string, enum: [max_output_tokens]}
        output: {type: array, items: {$ref: "#/components/schemas/OutputItem"}}
        usage:
          type: object
          required: [input_tokens, input_tokens_details, output_tokens, output_tokens_details, total_tokens]
          properties:
            input_tokens: {type: integer}
            input_tokens_details:
              type: object
              required: [cached_tokens, cache_write_tokens]
              properties:
                cached_tokens: {type: integer}
                cache_write_tokens: {type: integer, description: Always 0.}
            output_tokens: {type: integer}
            output_tokens_details: {$ref: "#/components/schemas/OutputDetails"}
            total_tokens: {type: integer}
        kvrelay: {$ref: "#/components/schemas/Provenance"}
        instructions: {type: string, nullable: true}
        max_output_tokens: {type: integer, nullable: true}
        metadata: {type: object, additionalProperties: {type: string}}
        parallel_tool_calls: {type: boolean}
        previous_response_id: {type: string, nullable: true}
        store: {type: boolean, description: "Whether the response was stored. In a stream, the last event decides."}
        temperature: {type: number}
        text: {$ref: "#/components/schemas/TextConfig"}
        tool_choice: {$ref: "#/components/schemas/ResponseToolChoice"}
        tools: {type: array, items: {$ref: "#/components/schemas/ResponseTool"}}
        top_p: {type: number}
        truncation: {type: string, enum: [disabled]}

    Status: {type: string, enum: [in_progress, completed, incomplete]}

    Empty: {type: array, maxItems: 0, items: {}}

    OutputItem:
      type: object
      required: [id, type, status]
      properties:
        id: {type: string}
        status: {$ref: "#/components/schemas/Status"}
      oneOf:
        - type: object
          required: [role, content]
          properties:
            type: {type: string, enum: [message]}
            role: {type: string, enum: [assistant]}
            content: {type: array, items: {$ref: "#/components/schemas/OutputText"}}
        - type: object
          required: [summary, content]
          properties:
            type: {type: string, enum: [reasoning]}
            summary: {$ref: "#/components/schemas/Empty"}
            content: {type: array, items: {$ref: "#/components/schemas/ReasoningText"}}
        - type: object
          required: [call_id, name, arguments]
          properties:
            type: {type: string, enum: [function_call]}
            call_id: {type: string}
            namespace: {type: string}
            name: {type: string}
            arguments: {type: string}
        - type: object
          required: [call_id, name, input]
          properties:
            type: {type: string, enum: [custom_tool_call]}
            call_id: {type: string}
            namespace: {type: string}
            name: {type: string}
            input: {type: string}

    OutputText:
      type: object
      required: [type, text, annotations, logprobs]
      properties:
        type: {type: string, enum: [output_text]}
        text: {type: string}
        annotations: {$ref: "#/components/schemas/Empty"}
        logprobs: {$ref: "#/components/schemas/Empty"}

    ReasoningText:
      type: object
      required: [type, text]
      properties:
        type: {type: string, enum: [reasoning_text]}
        text: {type: string}

    ResponseEvent:
      type: object
      required: [type, sequence_number]
      properties:
        sequence_number: {type: integer, minimum: 0}
        output_index: {type: integer}
        item_id: {type: string}
        content_index: {type: integer}
        delta: {type: string}
        text: {type: string}
        name: {type: string}
        arguments: {type: string}
        logprobs: {$ref: "#/components/schemas/Empty"}
      oneOf:
        - type: object
          required: [response]
          properties:
            type: {type: string, enum: [response.created, response.queued, response.in_progress, response.completed, response.incomplete, response.failed]}
            response: {$ref: "#/components/schemas/Response"}
        - type: object
          required: [output_index, item]
          properties:
            type: {type: string, enum: [response.output_item.added, response.output_item.done]}
            item: {$ref: "#/components/schemas/OutputItem"}
        - type: object
          required: [item_id, output_index, content_index, part]
          properties:
            type: {type: string, enum: [response.content_part.added, response.content_part.done]}
            part: {oneOf: [{$ref: "#/components/schemas/OutputText"}, {$ref: "#/components/schemas/ReasoningText"}]}
        - type: object
          required: [item_id, output_index, content_index, delta, logprobs]
          properties:
            type: {type: string, enum: [response.output_text.delta]}
        - type: object
          required: [item_id, output_index, content_index, text, logprobs]
          properties:
            type: {type: string, enum: [response.output_text.done]}
        - type: object
          required: [item_id, output_index, content_index, delta]
          properties:
            type: {type: string, enum: [response.reasoning_text.delta]}
        - type: object
          required: [item_id, output_index, content_index, text]
          properties:
            type: {type: string, enum: [response.reasoning_text.done]}
        - type: object
          required: [item_id, output_index, delta]
          properties:
            type: {type: string, enum: [response.function_call_arguments.delta, response.custom_tool_call_input.delta]}
        - type: object
          required: [item_id, output_index, input]
          properties:
            type: {type: string, enum: [response.custom_tool_call_input.done]}
            input: {type: string}
        - type: object
          required: [item_id, output_index, name, arguments]
          properties:
            type: {type: string, enum: [response.function_call_arguments.done]}
        - type: object
          required: [code, message, param, error]
          properties:
            type: {type: string, enum: [error]}
            code: {type: string}
            message: {type: string}
            param: {type: string, nullable: true}
            error: {$ref: "#/components/schemas/Error"}

    Provenance:
      type: object
      description: The workers that served the request, and counters summed over its choices. In a stream, only the last chunk has it.
      required: [prefill, decode, blocks_loaded, blocks_bad, tokens_recomputed, preemptions, failovers]
      properties:
        prefill: {type: string, nullable: true, description: "The worker's name, or null if that stage did not run."}
        decode: {type: string, nullable: true, description: "The worker's name, or null if that stage did not run."}
        blocks_loaded: {type: integer, description: Blocks that were verified and used.}
        blocks_bad: {type: integer, description: Blocks that were found in the store and failed to load or verify.}
        tokens_recomputed: {type: integer, description: Tokens recomputed because of a fault.}
        preemptions: {type: integer}
        failovers: {type: integer}

    Model:
      type: object
      required: [id, object, created, owned_by, max_model_len]
      properties:
        id: {type: string}
        object: {type: string, enum: [model]}
        created: {type: integer, description: "When it was loaded, in Unix seconds."}
        owned_by: {type: string}
        max_model_len: {type: integer, description: The context length.}

    ModelList:
      type: object
      required: [object, data]
      properties:
        object: {type: string, enum: [list]}
        data: {type: array, items: {$ref: "#/components/schemas/Model"}}

    Tokenized:
      type: object
      required: [count, max_model_len, tokens]
      properties:
        count: {type: integer}
        max_model_len: {type: integer}
        tokens: {type: array, items: {$ref: "#/components/schemas/TokenID"}}
        token_strs: {type: array, items: {type: string}, description: Token strings in the same format as in logprobs.}

    Detokenized:
      type: object
      required: [prompt]
      properties:
        prompt: {type: string}

    TokenizerInfo:
      type: object
      required: [bos_token, eos_token, pad_token, chat_template]
      properties:
        bos_token: {type: string, nullable: true}
        eos_token: {type: string, nullable: true}
        pad_token: {type: string, nullable: true}
        chat_template: {type: string, nullable: true, description: The Jinja source.}

    # Anthropic Messages

    AnthropicRequest:
      type: object
      description: A field that is not listed is rejected unless it is null or cannot affect the output, as metadata and cache_control cannot.
      required: [messages]
      properties:
        model: {$ref: "#/components/schemas/ModelName"}
        system: {$ref: "#/components/schemas/AnthropicContent"}
        messages:
          type: array
          minItems: 1
          maxItems: 10000
          description: The model continues a final assistant message.
          items:
            type: object
            required: [role]
            properties:
              role: {type: string, enum: [user, assistant, system]}
              content: {$ref: "#/components/schemas/AnthropicContent"}
              clear_at: {type: string, nullable: true, enum: [never, next_user_message, null]}
        tools:
          type: array
          nullable: true
          maxItems: 1024
          items:
            type: object
            required: [name]
            properties:
              type: {type: string, nullable: true, description: "`custom`, or the type of a server tool, which is not offered to the model."}
              name: {type: string}
              description: {type: string}
              input_schema: {type: object}
              input_examples: {type: array, items: {type: object}}
              strict: {type: boolean}
              defer_loading: {type: boolean}
        tool_choice:
          type: object
          nullable: true
          required: [type]
          properties:
            type: {type: string, enum: [auto, any, tool, none]}
            name: {type: string}
            disable_parallel_tool_use: {type: boolean}
        thinking:
          type: object
          nullable: true
          description: Thinking is disabled by default.
          required: [type]
          properties:
            type: {type: string, enum: [enabled, adaptive, disabled, between_tools]}
            budget_tokens: {type: integer, minimum: 0}
            display: {type: string, nullable: true, enum: [summarized, omitted, updates, titles, null]}
        output_config:
          type: object
          nullable: true
          properties:
            effort: {type: string, nullable: true, enum: [low, medium, high, xhigh, max, null]}
            format: &anthropicFormat
              type: object
              nullable: true
              required: [type, schema]
              properties:
                type: {type: string, enum: [json_schema]}
                schema: {type: object}
        output_format: *anthropicFormat
        max_tokens: {type: integer, minimum: 1, description: Reduced to the remaining context.}
        stop_sequences: {type: array, nullable: true, maxItems: 256, items: {type: string, maxLength: 1024}}
        temperature: {type: number, nullable: true, minimum: 0, maximum: 2}
        top_p: {type: number, nullable: true, minimum: 0, maximum: 1}
        top_k: {type: integer, nullable: true, minimum: -1}
        stream: {type: boolean, nullable: true}
        seed: {type: integer, nullable: true}
        min_tokens: {type: integer, nullable: true, minimum: 0}
        cache_salt: {type: string, nullable: true, maxLength: 1024}
        chat_template_kwargs: {type: object, nullable: true}

    AnthropicContent:
      oneOf:
        - {type: string, nullable: true}
        - type: array
          items:
            type: object
            required: [type]
            properties:
              type: {type: string, enum: [text, thinking, redacted_thinking, tool_use, tool_result, tool_addition, tool_removal]}

    AnthropicMessage:
      type: object
      required: [id, type, role, model, content, stop_reason, stop_sequence, usage]
      properties:
        id: {type: string}
        type: {type: string, enum: [message]}
        role: {type: string, enum: [assistant]}
        model: {type: string}
        content: {type: array, items: {$ref: "#/components/schemas/AnthropicBlock"}}
        stop_reason: &anthropicStopReason
          type: string
          nullable: true
          enum: [end_turn, max_tokens, stop_sequence, tool_use, model_context_window_exceeded, null]
        stop_sequence: {type: string, nullable: true}
        usage: {$ref: "#/components/schemas/AnthropicUsage"}
        omitted_tools: {type: array, items: {type: string}, description: The server tools that were not offered to the model.}
        kvrelay: {$ref: "#/components/schemas/Provenance"}

    AnthropicBlock:
      oneOf:
        - type: object
          required: [type, text]
          properties: {type: {type: string, enum: [text]}, text: {type: string}}
        - type: object
          required: [type, thinking, signature]
          properties: {type: {type: string, enum: [thinking]}, thinking: {type: string}, signature: {type: string}}
        - type: object
          required: [type, id, name, input]
          properties: {type: {type: string, enum: [tool_use]}, id: {type: string}, name: {type: string}, input: {type: object}}

    AnthropicUsage:
      type: object
      required: [input_tokens, cache_creation_input_tokens, cache_read_input_tokens, output_tokens]
      properties:
        input_tokens: {type: integer, minimum: 0, description: Excludes cache_read_input_tokens.}
        cache_creation_input_tokens: {type: integer, enum: [0]}
        cache_read_input_tokens: {type: integer, minimum: 0}
        output_tokens: {type: integer, minimum: 0}
        output_tokens_details: {type: object, required: [thinking_tokens], properties: {thinking_tokens: {type: integer}}}

    AnthropicEvent:
      oneOf:
        - type: object
          required: [type, message]
          properties: {type: {type: string, enum: [message_start]}, message: {$ref: "#/components/schemas/AnthropicMessage"}}
        - type: object
          required: [type, index, content_block]
          properties:
            type: {type: string, enum: [content_block_start]}
            index: {type: integer}
            content_block: {$ref: "#/components/schemas/AnthropicBlock"}
        - type: object
          required: [type, index, delta]
          properties:
            type: {type: string, enum: [content_block_delta]}
            index: {type: integer}
            delta:
              type: object
              required: [type]
              properties:
                type: {type: string, enum: [text_delta, thinking_delta, signature_delta, input_json_delta]}
                text: {type: string}
                thinking: {type: string}
                signature: {type: string}
                partial_json: {type: string}
        - type: object
          required: [type, index]
          properties: {type: {type: string, enum: [content_block_stop]}, index: {type: integer}}
        - type: object
          required: [type, delta, usage, kvrelay]
          properties:
            type: {type: string, enum: [message_delta]}
            delta:
              type: object
              required: [stop_reason, stop_sequence]
              properties: {stop_reason: *anthropicStopReason, stop_sequence: {type: string, nullable: true}}
            usage: {$ref: "#/components/schemas/AnthropicUsage"}
            kvrelay: {$ref: "#/components/schemas/Provenance"}
        - type: object
          required: [type]
          properties: {type: {type: string, enum: [message_stop, ping]}}
        - $ref: "#/components/schemas/AnthropicError"

    AnthropicModel:
      type: object
      required: [type, id, display_name, created_at, max_input_tokens]
      properties:
        type: {type: string, enum: [model]}
        id: {type: string}
        display_name: {type: string}
        created_at: {type: string, format: date-time}
        lifecycle: {type: string, enum: [active]}
        max_input_tokens: {type: integer}
        max_tokens: {type: integer}

    AnthropicModelList:
      type: object
      description: One page, which the query parameters limit, after_id and before_id select.
      required: [data, has_more, first_id, last_id]
      properties:
        data: {type: array, items: {$ref: "#/components/schemas/AnthropicModel"}}
        has_more: {type: boolean}
        first_id: {type: string, nullable: true}
        last_id: {type: string, nullable: true}

    AnthropicError:
      type: object
      required: [type, error, request_id]
      properties:
        type: {type: string, enum: [error]}
        request_id: {type: string}
        error:
          type: object
          required: [type, message]
          properties:
            type:
              type: string
              enum: [invalid_request_error, authentication_error, permission_error, not_found_error, timeout_error, request_too_large, rate_limit_error, overloaded_error, api_error]
            message: {type: string}

    # Errors

    ErrorResponse:
      type: object
      required: [error]
      properties:
        error: {$ref: "#/components/schemas/Error"}

    Error:
      type: object
      required: [message, type, param, code]
      properties:
        message: {type: string}
        type: {type: string, enum: [invalid_request_error, server_error, requests, tokens]}
        param: {type: string, nullable: true, description: The request field that caused the error.}
        code: {type: string, nullable: true}
