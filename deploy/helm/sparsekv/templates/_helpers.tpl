{{/* Keeps a user's text as it is. Kubernetes would expand $(NAME) in arguments and variables. */}}
{{- define "sparsekv.literal" -}}
{{ . | replace "$" "$$" | quote }}
{{- end }}

{{/* A size in MiB or GiB, as a number of MiB. */}}
{{- define "sparsekv.mebibytes" -}}
{{ mul (regexFind "^[0-9]+" .) (hasSuffix "GiB" . | ternary 1024 1) }}
{{- end }}

{{- define "sparsekv.labels" -}}
app.kubernetes.io/name: sparsekv
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "sparsekv.serverPods" -}}
{{ add (mul .Values.servers.count .Values.etcd.copies) .Values.etcd.spares }}
{{- end }}

{{/* What follows a Service's name in its address. */}}
{{- define "sparsekv.addressSuffix" -}}
{{ .Release.Namespace }}.svc.{{ .Values.clusterDomain }}:7070
{{- end }}

{{- define "sparsekv.etcdCluster" -}}
{{ .Values.etcd.cluster | default (printf "%s.%s" .Release.Namespace .Release.Name) }}
{{- end }}

{{/* What the servers' volumes are bound to. An upgrade may not change it. */}}
{{- define "sparsekv.layout" -}}
{{- if .Values.etcd.endpoints -}}
the cluster {{ include "sparsekv.etcdCluster" . }} under etcd
{{- else -}}
{{ .Values.servers.count }} servers without etcd
{{- end }}
{{- end }}

{{- define "sparsekv.saveRoot" -}}
{{ .Values.saves.url | default "/saves" | trimSuffix "/" }}
{{- end }}

{{/*
The templates below serve both servers and followers. Each takes a dictionary of:
  root       the chart's context
  name       the workload's name
  component  "server" or "follower"
  values     .Values.servers or .Values.followers
  part       for followers, the index of their part of the save
*/}}

{{- define "sparsekv.selector" -}}
{{ include "sparsekv.labels" .root }}
app.kubernetes.io/component: {{ .component }}
{{- if hasKey . "part" }}
sparsekv/part: {{ .part | quote }}
{{- end }}
{{- end }}

{{- define "sparsekv.metadata" -}}
name: {{ .name | quote }}
namespace: {{ .root.Release.Namespace | quote }}
labels:
  {{- include "sparsekv.selector" . | nindent 2 }}
{{- end }}

{{- define "sparsekv.disruptionBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "sparsekv.metadata" . | nindent 2 }}
spec:
  maxUnavailable: {{ int .values.maxUnavailable }}
  selector:
    matchLabels:
      {{- include "sparsekv.selector" . | nindent 6 }}
{{- end }}
