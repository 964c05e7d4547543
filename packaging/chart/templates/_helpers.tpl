{{/* Short enough for the labels that a StatefulSet derives from it. */}}
{{- define "hayase.name" -}}
{{ ternary .Release.Name (print .Release.Name "-hayase") (contains "hayase" .Release.Name) | trunc 52 | trimSuffix "-" }}
{{- end }}

{{- define "hayase.labels" -}}
app.kubernetes.io/name: hayase
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* What follows a pod's name in its address. */}}
{{- define "hayase.domain" -}}
{{ include "hayase.name" . }}-nodes.{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}
{{- end }}

{{- define "hayase.protocol" -}}
{{ if .Values.sasl.secretName }}SASL_{{ end }}{{ if .Values.tls.secretName }}SSL{{ else }}PLAINTEXT{{ end }}
{{- end }}

{{- define "hayase.voters" -}}
{{- range $id := until (int .Values.voters) -}}
{{ if $id }},{{ end }}{{ $id }}@{{ include "hayase.name" $ }}-{{ $id }}.{{ include "hayase.domain" $ }}:9093
{{- end }}
{{- end }}

{{/*
A --set argument for each of .settings, whose keys get .prefix. `helm --set settings.a.b=1` makes
nested maps. Helm reads every number in a file as a float, and Kubernetes expands $(NAME).
*/}}
{{- define "hayase.settings" -}}
{{- range $key, $value := .settings }}
{{- $key = print $.prefix $key }}
{{- if kindIs "map" $value }}
{{- include "hayase.settings" (dict "prefix" (print $key ".") "settings" $value) }}
{{- else }}
{{- if and (kindIs "float64" $value) (gt (maxf $value (mulf $value -1)) 9e15) }}
{{- fail (printf "settings: put quotes round the value of %s, or it loses digits" $key) }}
{{- end }}
- {{ printf "--set=%s=%s" $key (ternary $value (toJson $value) (kindIs "string" $value)) | replace "$" "$$" | toJson }}
{{- end }}
{{- end }}
{{- end }}
