{{- range list "worker" "gateway" "runner" (.Values.flower.enabled | ternary "flower" "") | compact }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "aenv.metadata" (list $ .) | nindent 2 }}
data:
  agentenv.yaml: |
    {{- include "aenv.settings" (list $ .) | nindent 4 }}
{{- end }}
