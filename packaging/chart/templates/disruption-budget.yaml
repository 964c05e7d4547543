apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "hayase.name" . }}
  labels: {{- include "hayase.labels" . | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "hayase.labels" . | nindent 6 }}
