apiVersion: apps/v1
kind: Deployment
metadata:
  name: trtserve
spec:
  replicas: 3
  template:
    spec:
      containers:
        - name: trtserve
          env:
            - {name: TRTSERVE_LOAD, value: on-demand}
            - {name: TRTSERVE_PEERS, value: trtserve-replicas}
