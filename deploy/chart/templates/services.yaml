{{- $name := include "hibernal.name" . }}
{{- $labels := include "hibernal.labels" (list . "node") | fromYaml | toJson }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  annotations: {{ toJson .Values.service.annotations }}
spec:
  type: {{ .Values.service.type }}
  selector: {{ $labels }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
---
# Each node has metrics of its own, and Prometheus finds them through this.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-nodes
  labels: {{ $labels }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {{ $labels }}
  ports:
    - {name: http, port: 8700}
{{- with .Values.ingress }}
{{- if .enabled }}
{{- $hosts := list (required "set ingress.host" .host) (printf "*.%s" .host) }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: {{ $name }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .tlsSecret }}
  tls:
    - {secretName: {{ quote . }}, hosts: {{ toJson $hosts }}}
  {{- end }}
  rules:
    {{- range $hosts }}
    - host: {{ quote . }}
      http:
        paths:
          - {path: /, pathType: Prefix, backend: {service: {name: {{ $name }}, port: {name: http}}}}
    {{- end }}
{{- end }}
{{- end }}
