{{- $part := list . "gateway" }}
{{- $gateway := .Values.gateway }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "aenv.metadata" $part | nindent 2 }}
spec:
  replicas: {{ $gateway.replicas }}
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
            - {name: AENV_GATEWAY_LISTEN, value: 0.0.0.0}
            - {name: AENV_GATEWAY_PORT, value: {{ quote $gateway.port }}}
            - {name: AENV_GATEWAY_TLS_CERTIFICATE, value: /etc/aenv/tls/tls.crt}
            - {name: AENV_GATEWAY_TLS_KEY, value: /etc/aenv/tls/tls.key}
            {{- include "aenv.secretVariable" (list .Values "AENV_GATEWAY_API_KEY" "gateway" "apiKey") | nindent 12 }}
          command: [aenv, gateway]
          ports:
            - {name: https, containerPort: {{ $gateway.port }}}
          startupProbe:
            tcpSocket: {port: https}
            periodSeconds: 2
            failureThreshold: 60
          readinessProbe:
            httpGet: {scheme: HTTPS, port: https, path: /health}
            timeoutSeconds: 10
          # Not /health, which fails while Redis is away.
          livenessProbe:
            exec: {command: {{ include "aenv.step" (list "gateway-alive") }}}
            periodSeconds: 30
            timeoutSeconds: 20
          lifecycle:
            # The Service's routes take a moment to forget the pod.
            preStop:
              exec: {command: [sleep, "5"]}
---
# Not RELEASE-gateway, whose AENV_GATEWAY_* variables would break aenv in the namespace's other pods.
{{ include "aenv.service" (list . .Release.Name "gateway") }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "aenv.metadata" $part | nindent 2 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "aenv.selector" $part | nindent 6 }}
