{{- $suffix := include "sparsekv.addressSuffix" . }}
# The addresses to give clients.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ printf "%s-addresses" .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "sparsekv.labels" . | nindent 4 }}
data:
  {{- if .Values.servers.enabled }}
  {{- $name := printf "%s-server" .Release.Name }}
  {{- $servers := list }}
  {{- /* A client takes 1,024 addresses at most. Only under etcd are there more, and there any will do. */}}
  {{- range include "sparsekv.serverPods" . | min 1024 | int | until }}
  {{- $servers = append $servers (printf "%s-%d.%s.%s" $name . $name $suffix) }}
  {{- end }}
  servers: {{ join "," $servers | quote }}
  {{- end }}
  {{- if .Values.followers.save }}
  {{- $followers := list }}
  {{- range until (int .Values.followers.count) }}
  {{- $followers = append $followers (printf "%s-follower-%d.%s" $.Release.Name . $suffix) }}
  {{- end }}
  followers: {{ join "," $followers | quote }}
  {{- end }}
