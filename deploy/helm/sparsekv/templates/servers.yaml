{{- if .Values.servers.enabled }}
{{- $name := printf "%s-server" .Release.Name }}
{{- $servers := dict "root" . "name" $name "component" "server" "values" .Values.servers }}
apiVersion: v1
kind: Service
metadata:
  {{- include "sparsekv.metadata" $servers | nindent 2 }}
spec:
  clusterIP: None
  # Servers must reach each other to become ready, and clients wait for one that is recovering.
  publishNotReadyAddresses: true
  selector:
    {{- include "sparsekv.selector" $servers | nindent 4 }}
  ports:
    - {name: grpc, port: 7070, targetPort: grpc}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  {{- include "sparsekv.metadata" $servers | nindent 2 }}
  annotations:
    sparsekv/layout: {{ include "sparsekv.layout" . | quote }}
spec:
  serviceName: {{ quote $name }}
  replicas: {{ include "sparsekv.serverPods" . }}
  # A copy may not be ready until a later pod has started.
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      {{- include "sparsekv.selector" $servers | nindent 6 }}
  template:
    {{- include "sparsekv.pod" $servers | nindent 4 }}
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.servers.storage.className }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests:
            storage: {{ quote .Values.servers.storage.size }}
---
{{ include "sparsekv.disruptionBudget" $servers }}
{{- end }}
