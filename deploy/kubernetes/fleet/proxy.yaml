apiVersion: apps/v1
kind: Deployment
metadata:
  name: trtserve-proxy
  labels: &labels {app.kubernetes.io/name: trtserve-proxy}
spec:
  replicas: 2
  selector: {matchLabels: *labels}
  template:
    metadata: {labels: *labels}
    spec:
      terminationGracePeriodSeconds: 50
      automountServiceAccountToken: false
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 99
        runAsGroup: 99
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: haproxy
          image: haproxy:3.0
          env:
            - {name: BIND, value: 0.0.0.0}
            - name: NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            # In full, since HAProxy's resolver has no search path.
            - {name: REPLICAS, value: trtserve-replicas.$(NAMESPACE).svc.cluster.local}
          ports:
            - {name: http, containerPort: 8000}
            - {name: grpc, containerPort: 8001}
          # No liveness probe: at its limit of connections, a sound proxy would fail one.
          readinessProbe:
            httpGet: {path: /v2/health/ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # For the Service to drop it. The image's stop signal then lets requests finish.
          lifecycle:
            preStop: {exec: {command: [sleep, "10"]}}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: config, mountPath: /usr/local/etc/haproxy, readOnly: true}
      volumes:
        - name: config
          configMap: {name: trtserve-proxy}
