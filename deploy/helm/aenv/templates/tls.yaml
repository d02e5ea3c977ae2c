{{- if or (not .Values.gateway.tlsSecret) (and .Values.flower.enabled (not .Values.flower.tlsSecret)) }}
{{- $tls := include "aenv.tls" . | fromYaml }}
# No pod mounts it. It outlives the release, as clients trust it.
apiVersion: v1
kind: Secret
metadata:
  {{- include "aenv.metadata" (list . "ca") | nindent 2 }}
  annotations:
    helm.sh/resource-policy: keep
type: kubernetes.io/tls
data:
  tls.crt: {{ $tls.ca }}
  tls.key: {{ $tls.caKey }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "aenv.metadata" (list . "tls") | nindent 2 }}
  annotations:
    aenv/names: {{ quote $tls.names }}
type: kubernetes.io/tls
data:
  ca.crt: {{ $tls.ca }}
  tls.crt: {{ $tls.certificate }}
  tls.key: {{ $tls.key }}
{{- end }}
