{{- if lt (int .Values.replicas) (int .Values.voters) }}
{{- fail "replicas is below voters. In a running cluster, lower voters first, in an upgrade of its own" }}
{{- end }}
{{- $protocol := include "hayase.protocol" . }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ include "hayase.name" . }}
  labels: {{- include "hayase.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ include "hayase.name" . }}-nodes
  # One at a time, the first pod would wait for a majority that never starts.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "hayase.labels" . | nindent 6 }}
  template:
    metadata:
      labels: {{- include "hayase.labels" . | nindent 8 }}
      annotations:
        prometheus.io/scrape: "true"
        prometheus.io/port: "9404"
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 300
      securityContext:
        runAsNonRoot: true
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {{ toJson .Values.seccompProfile }}
        {{- with .Values.podSecurityContext }}{{ toYaml . | nindent 8 }}{{ end }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      affinity:
        {{- with .Values.affinity }}
        {{- toYaml . | nindent 8 }}
        {{- else }}
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels: {{- include "hayase.labels" . | nindent 20 }}
        {{- end }}
      containers:
        - name: hayase
          image: {{ print (required "set image.repository to where you have pushed the image" .Values.image.repository) ":" (.Values.image.tag | default .Chart.AppVersion | toJson | trimAll "\"") | quote }}
          args:
            - serve
            {{- include "hayase.settings" (dict "prefix" "" "settings" .Values.settings) | indent 12 }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
            - name: HAYASE_NODE_ID
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['apps.kubernetes.io/pod-index']
            - name: HAYASE_CONTROLLER_QUORUM_VOTERS
              value: {{ include "hayase.voters" . | quote }}
            - name: HAYASE_CONTROLLER_LISTENER_NAMES
              value: CONTROLLER
            - name: HAYASE_LISTENERS
              value: {{ $protocol }}://:9092,CONTROLLER://:9093
            - name: HAYASE_ADVERTISED_LISTENERS
              value: {{ $protocol }}://$(POD_NAME).{{ include "hayase.domain" . }}:9092
            - name: HAYASE_HTTP_ADDRESS
              value: ":9404"
            {{- if .Values.tls.secretName }}
            - name: HAYASE_SSL_KEYSTORE_LOCATION
              value: /etc/hayase/tls
            - name: HAYASE_SSL_TRUSTSTORE_LOCATION
              value: /etc/hayase/tls/ca.crt
            {{- end }}
            {{- with .Values.sasl.secretName }}
            - name: NODE_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: {{ quote . }}
                  key: node-password
            - name: ADMIN_PASSWORD
              valueFrom:
                secretKeyRef:
                  name: {{ quote . }}
                  key: admin-password
            - name: HAYASE_SASL_JAAS_CONFIG
              value: org.apache.kafka.common.security.scram.ScramLoginModule required username="node" password="$(NODE_PASSWORD)";
            - name: HAYASE_BOOTSTRAP_USER
              value: admin:$(ADMIN_PASSWORD)
            - name: HAYASE_SUPER_USERS
              value: User:admin
            {{- end }}
            {{- with .Values.env }}{{ toYaml . | nindent 12 }}{{ end }}
          ports:
            - name: kafka
              containerPort: 9092
            - name: quorum
              containerPort: 9093
            - name: http
              containerPort: 9404
          # It passes during recovery and without a quorum, so a cold start may take any time.
          livenessProbe:
            httpGet:
              path: /healthz
              port: http
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet:
              path: /readyz
              port: http
            periodSeconds: 2
            # Not minReadySeconds, which evictions ignore, and so do updates of parallel pods.
            successThreshold: {{ div .Values.rejoinSeconds 2 | max 1 }}
            timeoutSeconds: 5
          resources: {{ toJson .Values.resources }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: data
              mountPath: /var/lib/kafka/data
            {{- if .Values.tls.secretName }}
            - name: tls
              mountPath: /etc/hayase/tls
              readOnly: true
            {{- end }}
      {{- with .Values.tls.secretName }}
      volumes:
        - name: tls
          secret:
            secretName: {{ quote . }}
      {{- end }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .Values.storage.size }}
