{{- if not .Values.existingSecret }}
{{- $kept := dig "data" dict (lookup "v1" "Secret" .Release.Namespace (include "hibernal.name" .)) }}
{{- $master := .Values.keys.master | default (get $kept "HIBERNAL_MASTER_KEY" | b64dec) | default (printf "v1:%s" (randBytes 32 | sha256sum)) }}
{{- $admin := .Values.keys.admin | default (get $kept "HIBERNAL_API_KEY" | b64dec) | default (printf "e2b_%.40s" (randBytes 32 | sha256sum)) }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "hibernal.name" . }}
  annotations:
    # Tokens, variables, secrets and an encrypted store are lost with the master key.
    helm.sh/resource-policy: keep
data:
  HIBERNAL_MASTER_KEY: {{ $master | b64enc }}
  HIBERNAL_API_KEY: {{ $admin | b64enc }}
  HIBERNAL_CATALOG: {{ required "set postgres.url, or existingSecret" .Values.postgres.url | b64enc }}
  {{- range $name, $value := .Values.bucket.variables }}
  {{ $name }}: {{ toString $value | b64enc | quote }}
  {{- end }}
{{- end }}
