{{/* Reaching Redis and S3. No message quotes a URL, which might hold a password. */}}

{{/* A variable from an existing Secret. It takes (list .Values VARIABLE SECTION KEY). */}}
{{- define "aenv.secretVariable" -}}
{{- $source := index (first .) (index . 2) (index . 3) }}
{{- $missing := printf "the chart has no default for a password or key: set `secret`, or `%s.%s.secret`, to an existing Secret that has %s" (index . 2) (index . 3) $source.key -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef:
      name: {{ $source.secret | default (first .).secret | required $missing | quote }}
      key: {{ quote $source.key }}
{{- end }}

{{/* The kubelet completes the URL, so that commands run by `kubectl exec` have it too. */}}
{{- define "aenv.redisVariables" -}}
{{- $url := .redis.url }}
{{- if regexMatch "://.*:.*@|sentinel_password=[^&]" $url }}
  {{- fail "redis.url must not hold a password: put that in the Secret that redis.password names" }}
{{- end }}
{{- $form := "^(rediss?(?:\\+sentinel)?://)(?:([^:@/]+)@)?([^@\\s]+)$" }}
{{- if not (regexMatch $form $url) }}
  {{- fail "set redis.url, as in rediss://redis.example.com:6379/0" }}
{{- end }}
{{- if not (hasPrefix "rediss" $url) }}
  {{- if not .redis.allowPlainText }}
    {{- fail "redis.url is not encrypted: use rediss://, or set redis.allowPlainText=true" }}
  {{- else if or .redis.ca.secret .redis.clientTlsSecret }}
    {{- fail "redis.ca and redis.clientTlsSecret need a rediss:// URL" }}
  {{- end }}
{{- end }}
{{- $options := list }}
{{- include "aenv.secretVariable" (list . "REDIS_PASSWORD" "redis" "password") }}
{{- if .redis.sentinelPassword.key }}
{{ include "aenv.secretVariable" (list . "SENTINEL_PASSWORD" "redis" "sentinelPassword") }}
  {{- $options = append $options "sentinel_password=$(SENTINEL_PASSWORD)" }}
{{- end }}
{{- if .redis.ca.secret }}
  {{- $options = append $options "ssl_ca_certs=/etc/aenv/redis-ca/ca.crt" }}
{{- end }}
{{- if .redis.clientTlsSecret }}
  {{- $options = append $options "ssl_certfile=/etc/aenv/redis-tls/tls.crt&ssl_keyfile=/etc/aenv/redis-tls/tls.key" }}
{{- end }}
{{- $url = regexReplaceAll $form $url "${1}${2}:$$(REDIS_PASSWORD)@${3}" }}
{{- if $options }}
  {{- $url = print $url (contains "?" $url | ternary "&" "?") (join "&" $options) }}
{{- end }}
- {name: AENV_REDIS_URL, value: {{ quote $url }}}
{{- end }}

{{/* The settings under storage.overlaybd.s3. */}}
{{- define "aenv.s3" -}}
{{- with .s3 }}
{{- if contains "@" .endpoint }}
  {{- fail "s3.endpoint must not hold a key: put those in a Secret" }}
{{- else if not (regexMatch "^(https?://.+)?$" .endpoint) }}
  {{- fail "s3.endpoint must be a URL, as in https://s3.example.com" }}
{{- else if and (hasPrefix "http:" .endpoint) (not .allowPlainText) }}
  {{- fail "s3.endpoint is not encrypted: use https://, or set s3.allowPlainText=true" }}
{{- end }}
bucket: {{ required "set s3.bucket" .bucket | quote }}
{{- range $key, $value := pick . "endpoint" "region" "prefix" }}
{{- if $value }}
{{ $key }}: {{ quote $value }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
