{{- if not .Values.existingSecret }}
{{- $name := include "hibernal.name" . }}
{{- $master := lookup "v1" "Secret" .Release.Namespace (printf "%s-master" $name) | dig "data" "HIBERNAL_MASTER_KEY" "" | b64dec }}
{{- $admin := lookup "v1" "Secret" .Release.Namespace $name | dig "data" "HIBERNAL_API_KEY" "" | b64dec }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}
  annotations: {helm.sh/resource-policy: keep}
data:
  HIBERNAL_API_KEY: {{ trim .Values.keys.admin | default $admin | default (printf "e2b_%.40s" (randBytes 32 | sha256sum)) | b64enc }}
  HIBERNAL_CATALOG: {{ required "set postgres.url, or existingSecret" .Values.postgres.url | b64enc }}
  {{- range $name, $value := .Values.bucket.variables }}
  {{ $name }}: {{ toString $value | b64enc | quote }}
  {{- end }}
---
# Tokens, variables, secrets and an encrypted store are lost with this key.
apiVersion: v1
kind: Secret
metadata:
  name: {{ $name }}-master
  annotations: {helm.sh/resource-policy: keep}
# A chart that is rendered without its cluster makes up a new key each time.
immutable: true
data:
  HIBERNAL_MASTER_KEY: {{ trim .Values.keys.master | default $master | default (printf "v1:%s" (randBytes 32 | sha256sum)) | b64enc }}
{{- end }}
