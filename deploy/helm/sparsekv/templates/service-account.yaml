apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ printf "%s-sparsekv" .Release.Name | quote }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "sparsekv.labels" . | nindent 4 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
