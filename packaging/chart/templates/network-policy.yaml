# Whoever reaches an unauthenticated quorum port controls the cluster, so only the nodes may.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "hayase.name" . }}
  labels: {{- include "hayase.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "hayase.labels" . | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: 9092
        - port: 9404
    - from:
        - podSelector:
            matchLabels: {{- include "hayase.labels" . | nindent 14 }}
