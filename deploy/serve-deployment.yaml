# Two servers follow what a training job publishes to an object store. Set the image and the path. Then:
#   kubectl create secret generic jagline-serve --from-literal=token="$(openssl rand -hex 32)"
#   kubectl apply -f deploy/serve-deployment.yaml
apiVersion: apps/v1
kind: Deployment
metadata:
  name: jagline-serve
spec:
  replicas: 2
  strategy:
    rollingUpdate:
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: jagline-serve
  template:
    metadata:
      labels:
        app.kubernetes.io/name: jagline-serve
    spec:
      # This account needs only to read and list the bucket.
      serviceAccountName: jagline
      # The pause below, and then up to 30 seconds for the requests that are under way.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: serve
          image: registry.example.com/jagline-serve:0.1.0
          args:
            - s3://BUCKET/served
            - --poll-seconds=5
            # Replicas that take users' events must share them: add --state=valkey://HOST.
          env:
            - name: JAGLINE_SERVE_TOKEN
              valueFrom:
                secretKeyRef:
                  name: jagline-serve
                  key: token
          ports:
            - name: http
              containerPort: 8000
          # /health answers once the model is loaded, needs no token, and stays 200 while the store is down.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
            failureThreshold: 120
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          lifecycle:
            # Requests still arrive for a moment after a pod has left the Service.
            preStop:
              exec:
                command: [sleep, "5"]
          # While a new base loads, the server holds two models.
          resources:
            requests:
              cpu: "2"
              memory: 4Gi
            limits:
              memory: 4Gi
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: scratch
              mountPath: /tmp
      volumes:
        - name: scratch
          emptyDir: {}
---
apiVersion: v1
kind: Service
metadata:
  name: jagline-serve
spec:
  selector:
    app.kubernetes.io/name: jagline-serve
  ports:
    - name: http
      port: 80
      targetPort: http
