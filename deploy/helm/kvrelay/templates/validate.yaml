{{- /* Rules that involve several values. values.schema.json has those for single values. */ -}}
{{- $values := .Values -}}
{{- $pools := include "kvrelay.pools" . | fromJsonArray -}}
{{- $tls := $values.redis.tls -}}

{{- $_ := required "image is required: build the Dockerfile, push the image, and set its reference" $values.image -}}
{{- if and (not $pools) (not $values.gateway.externalWorkers) -}}
{{- fail "gateway.externalWorkers is required if engine is openai or both pools are disabled" -}}
{{- end -}}
{{- if and (has "prefill" $pools) (not (has "decode" $pools)) -}}
{{- fail "prefill.enabled needs decode.enabled: for one pool that runs both stages, disable prefill instead" -}}
{{- end -}}
{{- if and $pools (not $values.secret.keys.workerSecret) -}}
{{- fail "secret.keys.workerSecret cannot be empty if the chart runs workers" -}}
{{- end -}}
{{- if not (or $values.redis.url $values.secret.keys.redisPassword) -}}
{{- fail "secret.keys.redisPassword can be empty only with an external redis.url" -}}
{{- end -}}
{{- if regexMatch `^[^/]*//[^/@:]*:[^/@]+@` $values.redis.url -}}
{{- fail "redis.url is stored in a ConfigMap: move its password to the Secret's key secret.keys.redisPassword" -}}
{{- end -}}
{{- if regexMatch `[?&]sentinel_password=` $values.redis.url -}}
{{- fail "redis.url is stored in a ConfigMap: remove sentinel_password, and set the whole URL as KVRELAY_STORE from a Secret, in the env of the gateway and of the workers" -}}
{{- end -}}
{{- if and $tls.secretName (not (hasPrefix "rediss" $values.redis.url)) -}}
{{- fail "redis.tls.secretName needs a redis.url that starts with rediss" -}}
{{- end -}}
{{- if or (ne (empty $tls.certKey) (empty $tls.keyKey)) (and $tls.certKey (not $tls.secretName)) -}}
{{- fail "a client certificate needs redis.tls.secretName, redis.tls.certKey and redis.tls.keyKey" -}}
{{- end -}}
{{- if and $tls.secretName (not $tls.caKey) (not $tls.certKey) -}}
{{- fail "redis.tls.secretName needs redis.tls.caKey or redis.tls.certKey" -}}
{{- end -}}

{{- range $key, $setting := dict "api-key" "apiKey" "admin-key" "adminKey" "worker-secret" "workerSecret" -}}
{{- if and (hasKey $values.gateway.config $key) (get $values.secret.keys $setting) -}}
{{- fail (printf "the Secret would override gateway.config.%s: remove it, or set secret.keys.%s to an empty string" $key $setting) -}}
{{- end -}}
{{- end -}}

{{- range $component := list "gateway" "prefill" "decode" -}}
{{- with (get $values $component).autoscaling -}}
{{- if and .enabled (gt (int .minReplicas) (int .maxReplicas)) -}}
{{- fail (printf "%s.autoscaling.minReplicas (%v) exceeds maxReplicas (%v)" $component .minReplicas .maxReplicas) -}}
{{- end -}}
{{- if and .enabled (has $component $pools) (not (and $values.monitoring.enabled $values.keda.prometheusURL)) -}}
{{- fail (printf "%s.autoscaling needs monitoring.enabled and keda.prometheusURL" $component) -}}
{{- end -}}
{{- end -}}
{{- end -}}
