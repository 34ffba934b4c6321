{{/*
Helm has no functions for addresses. These spell one as its family, 4 or 6, and then its bits, so that a network
contains whatever begins with it.
*/}}

{{- define "berth.bits" -}}
{{- if not (contains ":" .) -}}
  4{{ range splitList "." . }}{{ printf "%08b" (atoi .) }}{{ end -}}
{{- else -}}
  {{- $sides := list -}}
  {{- range $side := splitList "::" . -}}
    {{- $bits := "" -}}
    {{- range ternary list (splitList ":" $side) (empty $side) -}}
      {{- if not . }}{{ fail (printf "%s is not an IPv6 address" $) }}{{ end -}}
      {{- $group := printf "%016b" (int64 (print "0x" .)) -}}
      {{- if contains "." . }}{{ $group = include "berth.bits" . | trimPrefix "4" }}{{ end -}}
      {{- $bits = print $bits $group -}}
    {{- end -}}
    {{- $sides = append $sides $bits -}}
  {{- end -}}
  {{- $gap := sub 128 (len (join "" $sides)) -}}
  {{- if not (or (and (eq (len $sides) 1) (eq $gap 0)) (and (eq (len $sides) 2) (gt $gap 0))) -}}
    {{- fail (printf "%s is not an IPv6 address" .) -}}
  {{- end -}}
  6{{ join (repeat (int $gap) "0") $sides -}}
{{- end -}}
{{- end }}

{{/* An IPv4-mapped address counts as IPv4. */}}
{{- define "berth.hostBits" -}}
{{ regexReplaceAll "^60{80}1{16}" (include "berth.bits" .) "4" }}
{{- end }}

{{/* Only the prefix's bits. Refuses a network that has others. */}}
{{- define "berth.networkBits" -}}
{{- $parts := splitList "/" . -}}
{{- $bits := include "berth.bits" (first $parts) -}}
{{- $network := trunc (int (add1 (atoi (last $parts)))) $bits -}}
{{- if contains "1" (trimPrefix $network $bits) }}{{ fail (printf "the network %s has host bits" .) }}{{ end -}}
{{ $network }}
{{- end }}

{{/* The tunnel id and the probe address that the agent derives from a fabric's name: FNV-1a, in 32-bit halves. */}}
{{- define "berth.fabricIds" -}}
{{- $half := 4294967296 -}}
{{- $high := 0xcbf29ce4 -}}
{{- $low := 0x84222325 -}}
{{- range splitList "" (print . "/berth") -}}
  {{- $low = include "berth.xor" (list $low (int64 (printf "0x%x" .))) | int64 -}}
  {{- $product := mul $low 0x1b3 -}}
  {{- $high = mod (add (mul $high 0x1b3) (mul $low 0x100) (div $product $half)) $half -}}
  {{- $low = mod $product $half -}}
{{- end -}}
{{- $folded := include "berth.xor" (list $high $low) | int64 -}}
{{ mod $folded 0x1000000 }} {{ mod $high 32 }}.{{ mod (div $folded 0x1000000) 254 }}
{{- end }}

{{- define "berth.xor" -}}
{{- $result := 0 -}}
{{- $bit := 1 -}}
{{- range until 32 -}}
  {{- $result = add $result (mul $bit (mod (add (div (first $) $bit) (div (last $) $bit)) 2)) -}}
  {{- $bit = mul $bit 2 -}}
{{- end -}}
{{ $result }}
{{- end }}
