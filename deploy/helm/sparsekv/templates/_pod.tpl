{{/* The pod of a server or a follower. _helpers.tpl describes the argument. */}}
{{- define "sparsekv.pod" -}}
{{- $all := .root.Values }}
{{- $isServer := eq .component "server" }}
{{- $secrets := dict "token" $all.tokenSecret "read-token" $all.readTokenSecret "tls" $all.tls.secret }}
{{- if $isServer }}
{{- $_ := set $secrets "etcd" $all.etcd.tlsSecret }}
{{- end -}}
metadata:
  labels:
    {{- include "sparsekv.selector" . | nindent 4 }}
  annotations: {{ toJson .values.podAnnotations }}
spec:
  serviceAccountName: {{ printf "%s-sparsekv" .root.Release.Name | quote }}
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ int .values.stopSeconds }}
  {{- with $all.image.pullSecrets }}
  imagePullSecrets:
    {{- range . }}
    - name: {{ quote . }}
    {{- end }}
  {{- end }}
  securityContext:
    runAsNonRoot: true
    runAsUser: {{ int $all.user }}
    runAsGroup: {{ int $all.user }}
    fsGroup: {{ int $all.user }}
    fsGroupChangePolicy: OnRootMismatch
    seccompProfile: {type: RuntimeDefault}
  nodeSelector: {{ toJson .values.nodeSelector }}
  tolerations: {{ toJson .values.tolerations }}
  affinity:
    podAntiAffinity:
      {{- include "sparsekv.spread" . | nindent 6 }}
  containers:
    - name: sparsekv
      image: {{ printf "%s:%s" $all.image.repository ($all.image.tag | default .root.Chart.AppVersion) | quote }}
      imagePullPolicy: {{ $all.image.pullPolicy }}
      command: [sparsekv, serve]
      args:
        {{- include "sparsekv.commonArguments" . | nindent 8 }}
        {{- include (printf "sparsekv.%sArguments" .component) . | nindent 8 }}
      env:
        {{- include "sparsekv.variables" . | nindent 8 }}
      {{- with $all.s3.secret }}
      envFrom:
        - secretRef: {name: {{ quote . }}}
      {{- end }}
      ports:
        - {name: grpc, containerPort: 7070}
        - {name: health, containerPort: 7071}
        {{- if $all.metrics.enabled }}
        - {name: metrics, containerPort: 9090}
        {{- end }}
      {{- /* "liveness" is served during a recovery too, so a long one is never cut short. */}}
      startupProbe:
        grpc: {port: 7071, service: liveness}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 60
      livenessProbe:
        grpc: {port: 7071, service: liveness}
        periodSeconds: 10
        timeoutSeconds: 10
        failureThreshold: 6
      readinessProbe:
        grpc: {port: 7071}
        periodSeconds: 2
        timeoutSeconds: 2
        failureThreshold: 3
      resources: {{ include "sparsekv.resources" .values }}
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      volumeMounts:
        - {name: data, mountPath: /data}
        {{- if $all.saves.claim }}
        - {name: saves, mountPath: /saves, readOnly: {{ not $isServer }}}
        {{- end }}
        {{- /* Whole directories, since Kubernetes does not update a file mounted by subPath. */}}
        {{- range $name, $secret := $secrets }}
        {{- if $secret }}
        - {name: {{ $name }}, mountPath: /secrets/{{ $name }}, readOnly: true}
        {{- end }}
        {{- end }}
  volumes:
    {{- if not $isServer }}
    - name: data
      emptyDir: {sizeLimit: {{ quote .values.scratchSize }}}
    {{- end }}
    {{- with $all.saves.claim }}
    - name: saves
      persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- end }}
    {{- range $name, $secret := $secrets }}
    {{- if $secret }}
    - name: {{ $name }}
      secret: {secretName: {{ quote $secret }}, defaultMode: 0440}
    {{- end }}
    {{- end }}
{{- end }}

{{- define "sparsekv.spread" -}}
{{- $selector := dict "matchLabels" (include "sparsekv.selector" . | fromYaml) }}
{{- $term := dict "topologyKey" "kubernetes.io/hostname" "labelSelector" $selector }}
{{- if eq .values.spread "required" -}}
requiredDuringSchedulingIgnoredDuringExecution:
  - {{ toJson $term }}
{{- else -}}
preferredDuringSchedulingIgnoredDuringExecution:
  - weight: 100
    podAffinityTerm: {{ toJson $term }}
{{- end }}
{{- end }}

{{/* Takes .Values.servers or .Values.followers. The sum is that of docs/operations.md. */}}
{{- define "sparsekv.resources" -}}
{{- $budget := include "sparsekv.mebibytes" .memory }}
{{- $sum := printf "%dMi" (add $budget (mul 4 (include "sparsekv.mebibytes" .inFlight)) 128) }}
{{- $request := dig "requests" "memory" (dig "limits" "memory" $sum .resources) .resources }}
{{- $defaults := dict "requests" (dict "memory" $request) "limits" (dict "memory" $request) }}
{{- mergeOverwrite $defaults .resources | toJson }}
{{- end }}

{{- define "sparsekv.variables" -}}
- name: POD_NAME
  valueFrom: {fieldRef: {fieldPath: metadata.name}}
- name: NODE_NAME
  valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
{{- if eq .component "server" }}
- name: POD_INDEX
  valueFrom: {fieldRef: {fieldPath: "metadata.labels['apps.kubernetes.io/pod-index']"}}
{{- end }}
{{- with .root.Values.s3.region }}
- name: AWS_REGION
  value: {{ include "sparsekv.literal" . }}
{{- end }}
{{- with .root.Values.s3.endpoint }}
- name: AWS_ENDPOINT_URL_S3
  value: {{ include "sparsekv.literal" . }}
{{- end }}
{{- end }}

{{- define "sparsekv.commonArguments" -}}
{{- $all := .root.Values -}}
- --listen=0.0.0.0:7070
- --health=0.0.0.0:7071
{{- /* A store makes its directory private, which must not happen to the volume's root. */}}
- --dir=/data/store
- --count={{ int .values.count }}
- --memory={{ .values.memory }}
- --in-flight={{ .values.inFlight }}
- --log-format={{ $all.logFormat }}
{{- /* Without a claim, /saves does not exist and cannot be made, so a save fails. */}}
- {{ include "sparsekv.literal" (printf "--save-root=%s" (include "sparsekv.saveRoot" .root)) }}
- --token-file=/secrets/token/token
{{- if $all.readTokenSecret }}
- --read-token-file=/secrets/read-token/token
{{- end }}
{{- if $all.tls.secret }}
- --tls-cert=/secrets/tls/tls.crt
- --tls-key=/secrets/tls/tls.key
{{- end }}
{{- if $all.tls.mutual }}
- --tls-ca=/secrets/tls/ca.crt
{{- end }}
{{- if $all.metrics.enabled }}
- --metrics=0.0.0.0:9090
{{- if $all.metrics.public }}
{{- /* With a token, this opens only the metrics. */}}
- --insecure
{{- end }}
{{- end }}
{{- end }}

{{- define "sparsekv.serverArguments" -}}
{{- $etcd := .root.Values.etcd -}}
- --durability={{ .values.durability }}
{{- if not $etcd.endpoints }}
- --index=$(POD_INDEX)
{{- else }}
- {{ include "sparsekv.literal" (printf "--etcd=%s" (join "," $etcd.endpoints)) }}
- {{ include "sparsekv.literal" (printf "--cluster=%s" (include "sparsekv.etcdCluster" .root)) }}
- --copies={{ int $etcd.copies }}
- {{ printf "--advertise=$(POD_NAME).%s.%s" .name (include "sparsekv.addressSuffix" .root) | quote }}
{{- if eq .values.spread "preferred" }}
{{- /* Each pod looks like a host of its own. This keeps a share's copies on different nodes. */}}
- --zone=$(NODE_NAME)
{{- end }}
{{- if .root.Values.tls.secret }}
- --peer-ca=/secrets/tls/ca.crt
{{- end }}
{{- if $etcd.tlsSecret }}
- --etcd-ca=/secrets/etcd/ca.crt
{{- end }}
{{- if $etcd.clientCertificate }}
- --etcd-cert=/secrets/etcd/tls.crt
- --etcd-key=/secrets/etcd/tls.key
{{- end }}
{{- end }}
{{- end }}

{{- define "sparsekv.followerArguments" -}}
{{- $save := .values.save }}
{{- if not (hasPrefix "s3://" $save) }}
{{- $save = printf "%s/%s" (include "sparsekv.saveRoot" .root) $save }}
{{- end -}}
- {{ include "sparsekv.literal" (printf "--follow=%s" $save) }}
- --index={{ .part }}
{{- end }}
