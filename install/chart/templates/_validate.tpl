{{/* What the agent would refuse and the schema cannot express. */}}
{{- define "berth.validate" -}}
{{- range $section := list "targets" "fabrics" -}}
  {{- $names := list -}}
  {{- range get $.Values $section | default list -}}
    {{- if has .name $names }}{{ fail (printf "two %s are named %s" $section .name) }}{{ end -}}
    {{- $names = append $names .name -}}
  {{- end -}}
{{- end -}}
{{- $places := list -}}
{{- range .Values.routes -}}
  {{- include "berth.validateNetwork" .dst -}}
  {{- $ipv6 := contains ":" .dst -}}
  {{- if and .gw (ne $ipv6 (contains ":" (.gw | default ""))) }}{{ fail (printf "the route to %s has a gw of the other family" .dst) }}{{ end -}}
  {{- if and $ipv6 .mtu (lt (int .mtu) 1280) }}{{ fail (printf "the route to %s needs an mtu of at least 1280" .dst) }}{{ end -}}
  {{- $place := printf "%s %d %d" (lower .dst) (int64 (.table | default 254)) (int64 .priority) -}}
  {{- if has $place $places }}{{ fail (printf "two routes have the dst %s" .dst) }}{{ end -}}
  {{- $places = append $places $place -}}
{{- end -}}
{{- range .Values.fabrics }}{{ range .cidrs }}{{ include "berth.validateNetwork" . }}{{ end }}{{ end -}}
{{- end }}

{{/* Refuses an IPv4 network that has host bits. */}}
{{- define "berth.validateNetwork" -}}
{{- if not (contains ":" .) -}}
  {{- $parts := splitList "/" . -}}
  {{- $address := 0 -}}
  {{- range splitList "." (first $parts) }}{{ $address = add (mul $address 256) (atoi .) }}{{ end -}}
  {{- $size := 1 -}}
  {{- range until (int (sub 32 (atoi (last $parts)))) }}{{ $size = mul $size 2 }}{{ end -}}
  {{- if mod $address $size }}{{ fail (printf "the network %s has host bits" .) }}{{ end -}}
{{- end -}}
{{- end }}
