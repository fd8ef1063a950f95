{{- if .Values.controller.enabled }}
{{- $name := include "hibernal.name" . }}
{{- $labels := include "hibernal.labels" (list . "controller") | fromYaml | toJson }}
{{- $resources := dict "apiGroups" (list "hibernal.dev") "resources" (list "sandboxes") "verbs" (list "list" "watch" "patch") }}
{{- $status := dict "apiGroups" (list "hibernal.dev") "resources" (list "sandboxes/status") "verbs" (list "patch") }}
{{- include "hibernal.account" (list . "controller" (list $resources $status) dict) }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-controller
  labels: {{ $labels }}
spec:
  replicas: 1
  selector:
    matchLabels: {{ $labels }}
  template:
    metadata:
      labels: {{ $labels }}
      annotations: {hibernal.dev/secrets: {{ .Values.keys.admin | sha256sum | trunc 8 | quote }}}
    spec:
      serviceAccountName: {{ $name }}-controller
      imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
      containers:
        - name: controller
          {{- include "hibernal.image" . | nindent 10 }}
          args: [controller, --log-format=json]
          env:
            # By the variable that Kubernetes sets for the Service, which needs no DNS.
            - name: HIBERNAL_URL
              value: http://$({{ upper $name | replace "-" "_" }}_SERVICE_HOST):{{ .Values.service.port }}
            - name: HIBERNAL_API_KEY
              valueFrom:
                secretKeyRef:
                  name: {{ .Values.controller.keySecret | default (include "hibernal.secret" .) }}
                  key: HIBERNAL_API_KEY
          resources: {{ toJson .Values.controller.resources }}
          securityContext:
            runAsUser: 65534
            runAsNonRoot: true
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
{{- end }}
