{{- if .Values.followers.save }}
{{- range $part := until (int .Values.followers.count) }}
{{- $name := printf "%s-follower-%d" $.Release.Name $part }}
{{- $followers := dict "root" $ "name" $name "component" "follower" "values" $.Values.followers "part" $part }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "sparsekv.metadata" $followers | nindent 2 }}
spec:
  # Each pod takes up a new save by itself, so all of a client's connections must go to the same one.
  sessionAffinity: ClientIP
  selector:
    {{- include "sparsekv.selector" $followers | nindent 4 }}
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "sparsekv.metadata" $followers | nindent 2 }}
spec:
  replicas: {{ int $.Values.followers.replicas }}
  strategy:
    {{- if eq $.Values.followers.spread "required" }}
    # There may be no node for a further pod.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- else }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "sparsekv.selector" $followers | nindent 6 }}
  template:
    {{- include "sparsekv.pod" $followers | nindent 4 }}
---
{{ include "sparsekv.disruptionBudget" $followers }}
{{- end }}
{{- end }}
