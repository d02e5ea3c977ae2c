{{- $part := list . "runner" }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "aenv.metadata" $part | nindent 2 }}
spec:
  replicas: {{ .Values.runner.replicas }}
  selector:
    matchLabels:
      {{- include "aenv.selector" $part | nindent 6 }}
  template:
    metadata:
      {{- include "aenv.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "aenv.pod" $part | nindent 6 }}
      terminationGracePeriodSeconds: 60 # it kills its sandboxes, and hands its tasks back
      containers:
        - {{- include "aenv.container" $part | nindent 10 }}
          command: [aenv, runner]
          startupProbe:
            exec: {command: {{ include "aenv.step" (list "runner-ready") }}}
            periodSeconds: 5
            timeoutSeconds: 20
            failureThreshold: 60
          readinessProbe:
            exec: {command: {{ include "aenv.step" (list "runner-ready") }}}
            periodSeconds: 30
            timeoutSeconds: 20
          livenessProbe:
            exec: {command: {{ include "aenv.step" (list "runner-alive") }}}
            periodSeconds: 30
            timeoutSeconds: 20
