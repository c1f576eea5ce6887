{{- /* The rules that values.schema.json cannot state, or would report without their reason. */}}
{{- $etcd := .Values.etcd }}
{{- $save := .Values.followers.save }}

{{- if not (regexMatch "^[a-z][a-z0-9-]{0,44}$" .Release.Name) }}
{{- fail "the release's name goes into host names, so it must begin with a letter, and have no dot and at most 45 characters" }}
{{- end }}
{{- if not .Values.image.repository }}
{{- fail "set image.repository to where you pushed the image that deploy/Dockerfile builds" }}
{{- end }}
{{- if not .Values.tokenSecret }}
{{- fail "set tokenSecret to the name of a Secret that has the key `token`" }}
{{- end }}
{{- if eq .Values.tokenSecret .Values.readTokenSecret }}
{{- fail "readTokenSecret must differ from tokenSecret, or no client could write" }}
{{- end }}
{{- if not (or .Values.servers.enabled $save) }}
{{- fail "there is nothing to run: set servers.enabled or followers.save" }}
{{- end }}

{{- range $group := list "servers" "followers" }}
{{- range $key, $least := dict "memory" 16 "inFlight" 32 }}
{{- if lt (get (get $.Values $group) $key | include "sparsekv.mebibytes" | int) $least }}
{{- fail (printf "%s.%s must be at least %dMiB" $group $key $least) }}
{{- end }}
{{- end }}
{{- end }}

{{- if and .Values.tls.mutual (not .Values.tls.secret) }}
{{- fail "tls.mutual needs tls.secret" }}
{{- end }}
{{- if and .Values.tls.secret .Values.metrics.enabled (not .Values.metrics.public) }}
{{- fail "with TLS, scrapes may not send the token in the clear: set metrics.public=true or metrics.enabled=false" }}
{{- end }}

{{- if and (not $etcd.endpoints) (or (gt (int $etcd.copies) 1) $etcd.spares $etcd.cluster $etcd.tlsSecret) }}
{{- fail "etcd.copies, etcd.spares, etcd.cluster and etcd.tlsSecret need etcd.endpoints" }}
{{- end }}
{{- if and $etcd.clientCertificate (not $etcd.tlsSecret) }}
{{- fail "etcd.clientCertificate needs etcd.tlsSecret" }}
{{- end }}
{{- if and $etcd.endpoints (eq .Values.servers.durability "none") }}
{{- fail "under etcd, servers.durability must be log or sync" }}
{{- end }}

{{- if and .Values.saves.url .Values.saves.claim }}
{{- fail "give saves.url or saves.claim, and not both" }}
{{- end }}
{{- if and $save (not (hasPrefix "s3://" $save)) }}
{{- if or (hasPrefix "/" $save) (contains "://" $save) (has ".." (splitList "/" $save)) }}
{{- fail "followers.save must be a name below the save root, or an s3:// URL" }}
{{- end }}
{{- if not (or .Values.saves.url .Values.saves.claim) }}
{{- fail "followers.save is a name below the save root, so it needs saves.url or saves.claim" }}
{{- end }}
{{- end }}

{{- /* Such an upgrade would replace working servers with ones that refuse their volumes. */}}
{{- if .Values.servers.enabled }}
{{- $running := lookup "apps/v1" "StatefulSet" .Release.Namespace (printf "%s-server" .Release.Name) }}
{{- $wanted := include "sparsekv.layout" . }}
{{- $layout := dig "metadata" "annotations" "sparsekv/layout" $wanted $running }}
{{- if ne $layout $wanted }}
{{- fail (printf "the volumes belong to %s, and cannot serve %s: save, install another release, and load" $layout $wanted) }}
{{- end }}
{{- end }}
