{{- if .Values.flower.enabled }}
{{- $part := list . "flower" }}
{{- $flower := .Values.flower }}
{{- $answers := dict "scheme" "HTTPS" "port" "https" "path" "/healthcheck" | toJson }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "aenv.metadata" $part | nindent 2 }}
spec:
  replicas: 1 # each would remember only the tasks since its own start
  selector:
    matchLabels:
      {{- include "aenv.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- include "aenv.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "aenv.pod" $part | nindent 6 }}
      containers:
        - {{- include "aenv.container" $part | nindent 10 }}
            - {name: FLOWER_ADDRESS, value: 0.0.0.0}
            - {name: FLOWER_PORT, value: {{ quote $flower.port }}}
            - {name: FLOWER_CERTFILE, value: /etc/aenv/tls/tls.crt}
            - {name: FLOWER_KEYFILE, value: /etc/aenv/tls/tls.key}
            {{- include "aenv.secretVariable" (list .Values "LOGIN_PASSWORD" "flower" "password") | nindent 12 }}
            - {name: FLOWER_BASIC_AUTH, value: "aenv:$(LOGIN_PASSWORD)"}
          command: [aenv, flower]
          ports:
            - {name: https, containerPort: {{ $flower.port }}}
          startupProbe: {httpGet: {{ $answers }}, periodSeconds: 2, timeoutSeconds: 10, failureThreshold: 60}
          readinessProbe: {httpGet: {{ $answers }}, timeoutSeconds: 10}
          livenessProbe: {httpGet: {{ $answers }}, periodSeconds: 30, timeoutSeconds: 10}
---
{{ include "aenv.service" (list . (print .Release.Name "-flower") "flower") }}
{{- end }}
