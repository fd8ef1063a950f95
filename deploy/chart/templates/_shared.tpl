{{- define "hibernal.name" -}}
{{- if contains "hibernal" .Release.Name }}{{ .Release.Name }}{{ else }}{{ .Release.Name }}-hibernal{{ end -}}
{{- end }}

{{- define "hibernal.secret" -}}
{{ .Values.existingSecret | default (include "hibernal.name" .) }}
{{- end }}

{{/* Takes the chart's context and a component. */}}
{{- define "hibernal.labels" -}}
app.kubernetes.io/name: hibernal
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "hibernal.image" -}}
{{- $repository := required "set image.repository to where you have pushed the image" .Values.image.repository -}}
image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* Takes the chart's context, a component, its rules and its annotations. */}}
{{- define "hibernal.account" -}}
{{- $name := printf "%s-%s" (include "hibernal.name" (first .)) (index . 1) -}}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  annotations: {{ index . 3 | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
rules: {{ index . 2 | toJson }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $name }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}, namespace: {{ (first .).Release.Namespace | quote }}}
{{- end }}
