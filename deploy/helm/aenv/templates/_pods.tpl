{{/* What the parts have in common. Unless it says otherwise, each takes (list $ PART). */}}

{{- define "aenv.selector" -}}
app.kubernetes.io/name: aenv
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "aenv.metadata" -}}
name: {{ (first .).Release.Name }}-{{ last . }}
namespace: {{ (first .).Release.Namespace | quote }}
labels:
  {{- include "aenv.selector" . | nindent 2 }}
{{- end }}

{{/* Only the sections that the part reads, so that a change restarts no other. */}}
{{- define "aenv.settings" -}}
{{- $values := (first .).Values }}
{{- $settings := deepCopy ($values.settings | default dict) }}
{{- if eq (last .) "worker" }}
  {{- if dig "network" "proxy" "" $settings | toString | contains "@" }}
    {{- fail "settings.network.proxy must not hold a password: leave that out, and give the whole URL as AENV_NETWORK_PROXY from a Secret, in worker.env" }}
  {{- end }}
  {{- $storage := dict "overlaybd" (dict "s3" (include "aenv.s3" $values | fromYaml)) }}
  {{- mergeOverwrite (omit $settings "gateway" "runner") (dict "storage" $storage) | toYaml }}
{{- else if eq (last .) "gateway" }}
  {{- pick $settings "gateway" "node" | toYaml }}
{{- else }}
  {{- pick $settings (last .) | toYaml }}
{{- end }}
{{- end }}

{{- define "aenv.podMetadata" -}}
{{- $own := index (first .).Values (last .) -}}
labels:
  {{- merge (include "aenv.selector" . | fromYaml) ($own.podLabels | default dict) | toYaml | nindent 2 }}
annotations:
  {{- $ours := dict "checksum/settings" (include "aenv.settings" . | sha256sum) }}
  {{- if and (hasKey $own "tlsSecret") (not $own.tlsSecret) }}
    {{- $_ := set $ours "checksum/tls" ((include "aenv.tls" (first .) | fromYaml).certificate | sha256sum) }}
  {{- end }}
  {{- if eq (last .) "worker" }}
    {{- /* Or the autoscaler would remove a node that it takes for empty without a drain. */}}
    {{- $_ := set $ours "cluster-autoscaler.kubernetes.io/enable-ds-eviction" "true" }}
  {{- end }}
  {{- mergeOverwrite $ours ($own.podAnnotations | default dict) | toYaml | nindent 2 }}
{{- end }}

{{- define "aenv.pod" -}}
{{- $values := (first .).Values }}
{{- $own := index $values (last .) -}}
# A Service named aenv-gateway would set AENV_GATEWAY_PORT=tcp://..., which aenv takes for a setting.
enableServiceLinks: false
automountServiceAccountToken: false
{{- range $key := list "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
{{- with index $own $key }}
{{ dict $key . | toYaml }}
{{- end }}
{{- end }}
{{- with $values.imagePullSecrets }}
{{ dict "imagePullSecrets" . | toYaml }}
{{- end }}
{{- if ne (last .) "worker" }}
securityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - topologyKey: kubernetes.io/hostname
    maxSkew: 1
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels:
        {{- include "aenv.selector" . | nindent 8 }}
{{- end }}
volumes:
  {{- range include "aenv.volumes" . | fromYamlArray }}
  - {{ omit . "mountPath" | toJson }}
  {{- end }}
  {{- range $own.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* Each with its mountPath. Of a Secret, a pod gets only the keys that it needs. */}}
{{- define "aenv.volumes" -}}
{{- $release := (first .).Release }}
{{- $values := (first .).Values }}
{{- $own := index $values (last .) }}
- name: settings
  mountPath: /etc/aenv/settings
  configMap: {name: {{ $release.Name }}-{{ last . }}}
{{- $cas := dict "redis" $values.redis.ca }}
{{- if eq (last .) "worker" }}
{{- $_ := set $cas "s3" $values.s3.ca }}
# It has no mount propagation, so the node's FUSE mount never reaches the host, and ends with the pod.
- name: home
  mountPath: /var/lib/aenv
  hostPath:
    path: {{ printf "%s/%s/%s" $own.hostPath $release.Namespace $release.Name | clean | quote }}
    type: DirectoryOrCreate
{{- if eq (dig "storage" "export" "" ($values.settings | default dict) | toString) "ublk" }}
# The node writes a rule there, which keeps the host's udev from parsing guests' disks.
- {name: udev, mountPath: /run/udev, hostPath: {path: /run/udev, type: DirectoryOrCreate}}
{{- end }}
{{- else }}
- {name: tmp, mountPath: /tmp, emptyDir: {}}
{{- end }}
{{- range $server, $ca := $cas }}
{{- if $ca.secret }}
- name: {{ $server }}-ca
  mountPath: /etc/aenv/{{ $server }}-ca
  secret:
    secretName: {{ quote $ca.secret }}
    items: [{key: {{ quote $ca.key }}, path: ca.crt}]
{{- end }}
{{- end }}
{{- $pairs := dict "redis-tls" $values.redis.clientTlsSecret }}
{{- if hasKey $own "tlsSecret" }}
{{- $_ := set $pairs "tls" ($own.tlsSecret | default (print $release.Name "-tls")) }}
{{- end }}
{{- range $name, $secret := $pairs }}
{{- if $secret }}
- name: {{ $name }}
  mountPath: /etc/aenv/{{ $name }}
  secret:
    secretName: {{ quote $secret }}
    defaultMode: 0440
    items: [{key: tls.crt, path: tls.crt}, {key: tls.key, path: tls.key}]
{{- end }}
{{- end }}
{{- end }}

{{/* It ends with `env`, which the part continues. */}}
{{- define "aenv.container" -}}
{{- $values := (first .).Values }}
{{- $own := index $values (last .) -}}
name: {{ last . }}
image: {{ required "set `image` to one built from the Dockerfile's `aenv` target" $values.image | quote }}
imagePullPolicy: {{ $values.imagePullPolicy }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ $own.resources | default dict | toJson }}
securityContext:
  {{- if eq (last .) "worker" }}
  # It opens /dev/kvm and /dev/fuse, mounts, and gives each VMM its own namespaces and cgroups.
  privileged: true
  runAsUser: 0
  runAsGroup: 0
  {{- else }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
  {{- end }}
volumeMounts:
  {{- range include "aenv.volumes" . | fromYamlArray }}
  - {{ pick . "name" "mountPath" | toJson }}
  {{- end }}
  {{- range $own.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
env:
  {{- include "aenv.redisVariables" $values | nindent 2 }}
  - {name: AENV_CONFIG, value: /etc/aenv/settings/agentenv.yaml}
  {{- if ne (last .) "worker" }}
  - {name: HOME, value: /tmp}
  {{- end }}
  {{- range $own.env }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{/* It takes the list of a step's arguments. */}}
{{- define "aenv.step" -}}
{{ concat (list "python" "-P" "-m" "aenv_workers.worker.pod") . | toJson }}
{{- end }}

{{/* It takes (list $ NAME PART). */}}
{{- define "aenv.service" -}}
{{- $part := list (first .) (last .) }}
{{- $service := (index (first .).Values (last .)).service -}}
apiVersion: v1
kind: Service
metadata:
  {{- set (include "aenv.metadata" $part | fromYaml) "name" (index . 1) | toYaml | nindent 2 }}
  annotations: {{ $service.annotations | default dict | toJson }}
spec:
  type: {{ $service.type }}
  selector:
    {{- include "aenv.selector" $part | nindent 4 }}
  ports:
    - {name: https, appProtocol: https, port: {{ $service.port }}, targetPort: https}
{{- end }}
