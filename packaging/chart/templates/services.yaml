# For clients to start from.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "hayase.name" . }}
  labels: {{- include "hayase.labels" . | nindent 4 }}
spec:
  selector: {{- include "hayase.labels" . | nindent 4 }}
  ports:
    - name: kafka
      port: 9092
---
# A name for each pod. No node is ready before it has reached a majority of the voters.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "hayase.name" . }}-nodes
  labels: {{- include "hayase.labels" . | nindent 4 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{- include "hayase.labels" . | nindent 4 }}
  ports:
    - name: kafka
      port: 9092
    - name: quorum
      port: 9093
