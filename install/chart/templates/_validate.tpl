{{/* What the agent would refuse and the schema cannot express. */}}
{{- define "berth.validate" -}}
{{- range $section := list "targets" "fabrics" -}}
  {{- $names := list -}}
  {{- range get $.Values $section | default list -}}
    {{- if has .name $names }}{{ fail (printf "two %s are named %s" $section .name) }}{{ end -}}
    {{- $names = append $names .name -}}
  {{- end -}}
{{- end -}}
{{- include "berth.validateAddresses" .Values -}}
{{- include "berth.validateRoutes" .Values -}}
{{- include "berth.validateFabrics" .Values -}}
{{- if gt (len (include "berth.config" .)) 250000 }}{{ fail "the agent's config is larger than 250 kB, which a pod's annotations cannot hold" }}{{ end -}}
{{- end }}

{{- define "berth.validateAddresses" -}}
{{- range $target := .targets | default list }}{{ with .address -}}
  {{- $bits := include "berth.hostBits" . -}}
  {{- if regexMatch "^(.0+$|41+$|41110|611111111|61111111010)" $bits -}}
    {{- fail (printf "the address %s of target %s does not name one routable host" . $target.name) -}}
  {{- end -}}
{{- end }}{{ end -}}
{{- end }}

{{- define "berth.validateRoutes" -}}
{{- $places := dict -}}
{{- range $route := .routes -}}
  {{- $network := include "berth.networkBits" .dst -}}
  {{- $ipv6 := hasPrefix "6" $network -}}
  {{- with .gw -}}
    {{- if not (regexMatch (printf "^%s0*1" (trunc 1 $network)) (include "berth.hostBits" .)) -}}
      {{- fail (printf "the route to %s needs a gw that is a host of the same family" $route.dst) -}}
    {{- end -}}
  {{- end -}}
  {{- if and $ipv6 .mtu (lt (int .mtu) 1280) }}{{ fail (printf "the route to %s needs an mtu of at least 1280" .dst) }}{{ end -}}
  {{- $place := printf "%s %d %d" $network (int64 (.table | default 254)) (int64 (.priority | default (ternary 1024 0 $ipv6))) -}}
  {{- if hasKey $places $place }}{{ fail (printf "two routes have the dst %s" .dst) }}{{ end -}}
  {{- $_ := set $places $place true -}}
{{- end -}}
{{- end }}

{{- define "berth.validateFabrics" -}}
{{- $networks := dict -}}
{{- range list "0.0.0.0/8" "127.0.0.0/8" "169.254.0.0/16" "224.0.0.0/4" "::/64" "fd62:6572:7468::/48" "fe80::/10" "ff00::/8" -}}
  {{- $_ := set $networks (include "berth.networkBits" .) (printf "%s, which is reserved" .) -}}
{{- end -}}
{{- $ids := dict -}}
{{- range $fabric := .fabrics -}}
  {{- range $cidr := .cidrs -}}
    {{- $own := include "berth.networkBits" . -}}
    {{- range $other, $what := $networks -}}
      {{- if or (hasPrefix $own $other) (hasPrefix $other $own) }}{{ fail (printf "%s of fabric %s overlaps %s" $cidr $fabric.name $what) }}{{ end -}}
    {{- end -}}
    {{- $_ := set $networks $own (printf "%s of fabric %s" . $fabric.name) -}}
  {{- end -}}
  {{- range include "berth.fabricIds" .name | splitList " " -}}
    {{- if hasKey $ids . }}{{ fail (printf "the names %s and %s give the same tunnel id or probe address; rename one fabric" (get $ids .) $fabric.name) }}{{ end -}}
    {{- $_ := set $ids . $fabric.name -}}
  {{- end -}}
{{- end -}}
{{- end }}
