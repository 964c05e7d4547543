{{- if .Values.metrics.podMonitor }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "hayase.name" . }}
  labels:
    {{- include "hayase.labels" . | nindent 4 }}
    {{- with .Values.metrics.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  selector:
    matchLabels: {{- include "hayase.labels" . | nindent 6 }}
  podMetricsEndpoints:
    - port: http
{{- end }}
