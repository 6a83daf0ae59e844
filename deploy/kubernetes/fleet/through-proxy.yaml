# Clients keep the base's address.
apiVersion: v1
kind: Service
metadata:
  name: trtserve
spec:
  selector: {app.kubernetes.io/name: trtserve-proxy}
  # Each proxy remembers for itself where a model's sequences are.
  sessionAffinity: ClientIP
  ports:
    - {port: 8002, $patch: delete}
