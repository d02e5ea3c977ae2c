{{- $part := list . "worker" }}
{{- $worker := .Values.worker }}
# It has no rights in the cluster. It is there for a cloud to attach a role to.
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "aenv.metadata" $part | nindent 2 }}
  annotations: {{ $worker.serviceAccountAnnotations | default dict | toJson }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "aenv.metadata" $part | nindent 2 }}
spec:
  selector:
    matchLabels:
      {{- include "aenv.selector" $part | nindent 6 }}
  updateStrategy:
    type: RollingUpdate
    # A node's folder is locked, so its new pod cannot start beside the old one.
    rollingUpdate: {maxSurge: 0, maxUnavailable: {{ toJson $worker.maxUnavailable }}}
  template:
    metadata:
      {{- include "aenv.podMetadata" $part | nindent 6 }}
    spec:
      {{- include "aenv.pod" $part | nindent 6 }}
      serviceAccountName: {{ .Release.Name }}-worker
      {{- if $worker.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      # So that the pause process is PID 1, and reaps orphans. An init of our own would share our cgroup.
      shareProcessNamespace: true
      # After the drain, the node has six minutes to upload the paused sandboxes that are left.
      terminationGracePeriodSeconds: {{ add $worker.drainSeconds 360 }}
      containers:
        - {{- include "aenv.container" $part | nindent 10 }}
            - {name: NODE_NAME, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
            - {name: AENV_HOME, value: /var/lib/aenv}
            - {name: AENV_CACHE, value: /var/lib/aenv/cache}
            - {name: AENV_NODE_LISTEN, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            - {name: AENV_NODE_DATA_PORT, value: {{ quote $worker.port }}}
            # From a pod, the node cannot see its host's address, which may be public.
            - {name: HOST_IP, valueFrom: {fieldRef: {fieldPath: status.hostIP}}}
            - name: AENV_NETWORK_CLOSED_RANGES
              value: {{ append (dig "network" "closed_ranges" list (.Values.settings | default dict)) "$(HOST_IP)" | toJson | quote }}
            {{- if not .Values.s3.workloadIdentity }}
            {{- include "aenv.secretVariable" (list .Values "AENV_STORAGE_OVERLAYBD_S3_ACCESS_KEY_ID" "s3" "accessKeyId") | nindent 12 }}
            {{- include "aenv.secretVariable" (list .Values "AENV_STORAGE_OVERLAYBD_S3_SECRET_ACCESS_KEY" "s3" "secretAccessKey") | nindent 12 }}
            {{- end }}
            {{- if .Values.s3.ca.secret }}
            - {name: AWS_CA_BUNDLE, value: /etc/aenv/s3-ca/ca.crt}
            {{- end }}
          command: {{ include "aenv.step" (list "start-worker") }}
          ports:
            - {name: data, containerPort: {{ $worker.port }}}
          # Not a command, which would join the cgroup that the starting node must have to itself.
          startupProbe:
            tcpSocket: {port: data}
            periodSeconds: 5
            failureThreshold: 180 # a first start may have to make the guests' kernel
          readinessProbe:
            exec: {command: {{ include "aenv.step" (list "worker-ready") }}}
            periodSeconds: 15
            timeoutSeconds: 30
          livenessProbe:
            exec: {command: {{ include "aenv.step" (list "worker-alive") }}}
            periodSeconds: 60
            timeoutSeconds: 30
            failureThreshold: 5
          lifecycle:
            preStop:
              exec: {command: {{ include "aenv.step" (list "drain" (int $worker.drainSeconds | toString)) }}}
