{{- include "berth.validate" . }}
{{- $platform := include "berth.platform" . | fromYaml }}
{{- $paths := $platform.hostPaths }}
{{- $address := .Values.listen.address | default (ternary "0.0.0.0" "127.0.0.1" .Values.podMonitor.enabled) }}
{{- if and .Values.podMonitor.enabled (has $address (list "127.0.0.1" "::1")) }}
{{- fail "podMonitor.enabled needs a listen.address that Prometheus can reach: leave it empty, or set 0.0.0.0 or ::" }}
{{- end }}
{{- $loopback := ternary "::1" "127.0.0.1" (contains ":" $address) }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  {{- include "berth.metadata" (list . "berth-agent") | nindent 2 }}
    app.kubernetes.io/component: agent
spec:
  selector:
    matchLabels:
      {{- include "berth.agentLabels" . | nindent 6 }}
  updateStrategy:
    {{- toYaml .Values.updateStrategy | nindent 4 }}
  template:
    metadata:
      labels:
        {{- merge (include "berth.agentLabels" . | fromYaml) .Values.podLabels | toYaml | nindent 8 }}
      annotations:
        {{- $own := dict "berth.cni/mode" .Values.mode "berth.cni/startup-taint" .Values.startupTaint }}
        {{- $_ := set $own "berth.cni/config" (include "berth.config" .) }}
        {{- merge $own .Values.podAnnotations | toYaml | nindent 8 }}
    spec:
      serviceAccountName: berth-agent
      # The node's network is the agent's subject, and the pod must start before any CNI works.
      hostNetwork: true
      dnsPolicy: Default
      enableServiceLinks: false
      # Stopping cleans up nothing, so there is little to wait for.
      terminationGracePeriodSeconds: 5
      {{- include "berth.placement" . | nindent 6 }}
      tolerations:
        {{- toYaml .Values.tolerations | nindent 8 }}
      containers:
        - name: agent
          image: {{ include "berth.image" . | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          args:
            - run
            - --config=/etc/berth/config.yaml
            - --cni-conf-dir={{ $paths.cniConf }}
            - --cni-bin-dir={{ $paths.cniBin }}
            - --cni-cache-dir={{ $paths.cniCache }}
            - --log-level={{ .Values.log.level }}
            - --log-format={{ .Values.log.format }}
          env:
            - name: BERTH_NODE_NAME
              valueFrom:
                fieldRef:
                  fieldPath: spec.nodeName
            # In the environment, so that `kubectl exec ... berth-agent status` finds the agent too.
            - name: BERTH_LISTEN
              value: {{ printf (ternary "[%s]:%d" "%s:%d" (contains ":" $address)) $address (int .Values.listen.port) | quote }}
            {{- with include "berth.apiServerEnv" . }}
            {{- . | nindent 12 }}
            {{- end }}
          ports:
            - name: http
              containerPort: {{ .Values.listen.port }}
          livenessProbe:
            httpGet: {host: {{ $loopback | quote }}, port: http, path: /healthz}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          # Ready when the node is as its mode asks: managed, observed or handed back.
          readinessProbe:
            httpGet: {host: {{ $loopback | quote }}, port: http, path: "/readyz?rollout"}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 2
          terminationMessagePolicy: FallbackToLogsOnError
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            privileged: false
            runAsUser: 0
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              add:
                - NET_ADMIN # links, routes, nftables and conntrack
                - NET_RAW # ICMP probes, and iptables-legacy
                - NET_BROADCAST # hearing of route changes in pods, without holding their namespaces open
                - SYS_ADMIN # entering a pod's network namespace; mounting /proc/sys/net in this container
                - DAC_OVERRIDE # CNI folders that root does not own, as under Kubespray
            {{- range $key, $value := dict "seLinuxOptions" $platform.seLinuxOptions "appArmorProfile" .Values.appArmorProfile "seccompProfile" .Values.seccompProfile }}
            {{- with $value }}
            {{ $key }}:
              {{- toYaml . | nindent 14 }}
            {{- end }}
            {{- end }}
          volumeMounts:
            - {name: config, mountPath: /etc/berth, readOnly: true}
            - {name: memory, mountPath: /var/cache/berth}
            - {name: tmp, mountPath: /tmp}
            - {name: records, mountPath: /run/berth}
            {{- range $index, $path := $paths.readOnly }}
            - {name: read-only-{{ $index }}, mountPath: {{ $path | quote }}, readOnly: true}
            {{- end }}
            - {name: cni-conf, mountPath: {{ $paths.cniConf | quote }}}
            - {name: cni-bin, mountPath: {{ $paths.cniBin | quote }}}
            - {name: cni-cache, mountPath: {{ $paths.cniCache | quote }}, readOnly: true}
            - {name: netns, mountPath: {{ $paths.netns | quote }}, readOnly: true, mountPropagation: HostToContainer}
            - {name: flannel, mountPath: /run/flannel, readOnly: true}
            - {name: xtables-lock, mountPath: /run/xtables.lock}
            - {name: sysctls, mountPath: /host/proc/sys/net}
      volumes:
        # Part of the pod, so new values arrive only with the rollout. An old pod would reread a ConfigMap on restart.
        - name: config
          downwardAPI:
            items:
              - path: config.yaml
                fieldRef: {fieldPath: "metadata.annotations['berth.cni/config']"}
        # The Node's mode label as last seen, for a restart while the API server is down.
        - name: memory
          emptyDir: {}
        - name: tmp
          emptyDir: {}
        # Pod records and the node lock, shared with the plugin; sources.json.
        - name: records
          hostPath: {path: /run/berth, type: DirectoryOrCreate}
        {{- range $index, $path := $paths.readOnly }}
        - name: read-only-{{ $index }}
          hostPath: {path: {{ $path | quote }}, type: Directory}
        {{- end }}
        # The chain, 01-berth.conflist.
        - name: cni-conf
          hostPath: {path: {{ $paths.cniConf | quote }}, type: DirectoryOrCreate}
        # The plugin goes here. portmap is run from here to hand pods back.
        - name: cni-bin
          hostPath: {path: {{ $paths.cniBin | quote }}, type: DirectoryOrCreate}
        # The runtime's results, from which pods that started without berth are adopted.
        - name: cni-cache
          hostPath: {path: {{ $paths.cniCache | quote }}, type: DirectoryOrCreate}
        # Pods' network namespaces, to mend their routes. Absent until the first pod starts.
        - name: netns
          hostPath: {path: {{ $paths.netns | quote }}, type: DirectoryOrCreate}
        # subnet.env, flannel's sign that it is ready.
        - name: flannel
          hostPath: {path: /run/flannel, type: DirectoryOrCreate}
        # Taking turns with the node's other iptables users.
        - name: xtables-lock
          hostPath: {path: /run/xtables.lock, type: FileOrCreate}
        # Network sysctls, which are read-only in an unprivileged container's own /proc.
        - name: sysctls
          hostPath: {path: /proc/sys/net, type: Directory}
