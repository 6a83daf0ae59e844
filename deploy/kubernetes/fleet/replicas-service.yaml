# Its name has each replica's address, for the proxies, for Prometheus and for the other replicas.
apiVersion: v1
kind: Service
metadata:
  name: trtserve-replicas
  labels: {app.kubernetes.io/name: trtserve}
spec:
  clusterIP: None
  # The proxies check readiness themselves, and a load call must reach a replica that is starting.
  publishNotReadyAddresses: true
  selector: {app.kubernetes.io/name: trtserve}
  ports:
    - {name: http, port: 8000, targetPort: http}
    - {name: grpc, port: 8001, targetPort: grpc}
    - {name: metrics, port: 8002, targetPort: metrics}
