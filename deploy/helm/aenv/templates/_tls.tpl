{{/*
The fleet's CA and the certificate of its gateways and Flower, in base64. Both are read back from
the cluster on an upgrade. Only a change of names, or a Secret that was deleted, makes a new one.
The result is kept in .Values, so that every template of one rendering gets the same.
*/}}
{{- define "aenv.tls" -}}
{{- if not .Values.madeTls }}
  {{- $name := .Release.Name }}
  {{- $namespace := .Release.Namespace }}
  {{- $days := 3650 }}

  {{- $hosts := list }}
  {{- range list $name (print $name "-flower") }}
    {{- $full := printf "%s.%s.svc" . $namespace }}
    {{- $hosts = concat $hosts (list . (print . "." $namespace) $full (print $full "." $.Values.clusterDomain)) }}
  {{- end }}
  {{- $addresses := list }}
  {{- /* Loopback is for `kubectl port-forward`, and the wildcards are for guests' ports. */}}
  {{- range concat (list "localhost" "aenv.localhost" "127.0.0.1") (.Values.tls.names | default list) }}
    {{- if regexMatch "^[0-9.]+$|:" . }}
      {{- $addresses = append $addresses . }}
    {{- else }}
      {{- $hosts = concat $hosts (list . (print "*." .)) }}
    {{- end }}
  {{- end }}
  {{- $names := concat $hosts $addresses | sortAlpha | join "," }}

  {{- $ca := dict }}
  {{- with (lookup "v1" "Secret" $namespace (print $name "-ca")).data }}
    {{- $ca = buildCustomCert (get . "tls.crt") (get . "tls.key") }}
  {{- else }}
    {{- $ca = genCA (print "aenv CA " (randAlphaNum 8)) $days }}
  {{- end }}
  {{- $made := dict "names" $names "ca" (b64enc $ca.Cert) "caKey" (b64enc $ca.Key) }}

  {{- $old := lookup "v1" "Secret" $namespace (print $name "-tls") }}
  {{- if and (eq (dig "metadata" "annotations" "aenv/names" "" $old) $names) (eq (dig "data" "ca.crt" "" $old) $made.ca) }}
    {{- $made = merge $made (dict "certificate" (get $old.data "tls.crt") "key" (get $old.data "tls.key")) }}
  {{- else }}
    {{- $new := genSignedCert $name $addresses $hosts $days $ca }}
    {{- $made = merge $made (dict "certificate" (b64enc $new.Cert) "key" (b64enc $new.Key)) }}
  {{- end }}
  {{- $_ := set .Values "madeTls" $made }}
{{- end }}
{{- toYaml .Values.madeTls }}
{{- end }}
