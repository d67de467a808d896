{{- define "rollbackd.name" -}}
{{ ternary .Release.Name (printf "%s-rollbackd" .Release.Name) (contains "rollbackd" .Release.Name) | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "rollbackd.operator" -}}
{{ include "rollbackd.name" . }}-operator
{{- end }}

{{- define "rollbackd.store" -}}
{{ include "rollbackd.name" . }}-store
{{- end }}

{{- define "rollbackd.image" -}}
{{ .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}
{{- end }}

{{- define "rollbackd.labels" -}}
app.kubernetes.io/name: rollbackd
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "rollbackd.containerSecurity" -}}
allowPrivilegeEscalation: false
readOnlyRootFilesystem: true
capabilities: {drop: [ALL]}
{{- end }}
