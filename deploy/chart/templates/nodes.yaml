{{- $name := include "hibernal.name" . }}
{{- $labels := include "hibernal.labels" (list . "node") | fromYaml | toJson }}
{{- $leases := dict "apiGroups" (list "coordination.k8s.io") "resources" (list "leases") "verbs" (list "get" "list" "create" "update" "delete") }}
{{- $settings := dict "cluster" $name "listen" "0.0.0.0:8700" "log-format" "json" "store" (required "set bucket.url" .Values.bucket.url) }}
{{- if .Values.ingress.enabled }}{{ $_ := set $settings "domain" .Values.ingress.host }}{{ end }}
{{- if and .Values.ingress.enabled .Values.ingress.tlsSecret }}{{ $_ := set $settings "behind-tls" true }}{{ end }}
{{- range $flag, $value := .Values.settings }}{{ $_ := set $settings (replace "_" "-" $flag) $value }}{{ end }}
{{- include "hibernal.account" (list . "node" (list $leases) .Values.serviceAccount.annotations) }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{ $labels }}
spec:
  serviceName: {{ $name }}-nodes
  replicas: {{ .Values.nodes }}
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      {{- $secrets := list .Values.postgres .Values.bucket .Values.keys | toJson | sha256sum }}
      annotations: {{ merge (dict "hibernal.dev/secrets" (trunc 8 $secrets)) .Values.podAnnotations | toJson }}
    spec:
      serviceAccountName: {{ $name }}-node
      # Their variables would be taken for settings.
      enableServiceLinks: false
      terminationGracePeriodSeconds: {{ .Values.drainSeconds }}
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      priorityClassName: {{ quote .Values.priorityClassName }}
      nodeSelector: {{ toJson .Values.nodeSelector }}
      tolerations: {{ toJson .Values.tolerations }}
      {{- if .Values.oneNodePerMachine }}
      affinity:
        podAntiAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {{ $labels }}}}
      {{- end }}
      containers:
        - name: hibernal
          {{- include "hibernal.image" . | nindent 10 }}
          args: [supervise, serve]
          envFrom:
            - secretRef: {name: {{ include "hibernal.secret" . }}}
            {{- if not .Values.existingSecret }}
            - secretRef: {name: {{ $name }}-master}
            {{- end }}
          env:
            - {name: HIBERNAL_NODE_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- range $flag, $value := $settings }}
            - name: HIBERNAL_{{ upper $flag | replace "-" "_" }}
              {{- $text := kindIs "float64" $value | ternary (toJson $value) (kindIs "slice" $value | ternary (join "," $value) (toString $value)) }}
              value: {{ replace "$" "$$" $text | quote }}
            {{- end }}
          ports:
            - {name: http, containerPort: 8700}
            - {name: nodes, containerPort: 8701}
          # It makes mounts, cgroups, namespaces and firewall rules, all inside the pod.
          securityContext: {privileged: true}
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: data, mountPath: /var/lib/hibernal}
          readinessProbe:
            httpGet: {path: "/health?ready", port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          # A restart of the container ends every sandbox in it, and the supervisor restarts a server that has crashed.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 10
            failureThreshold: 30
          lifecycle:
            # For the Service to stop sending new connections.
            preStop: {sleep: {seconds: 2}}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.volume.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ quote .Values.volume.size }}}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{ $labels }}
