# Two machines of eight GPUs train one run, which lies in an object store. They share no volume.
# Set the image, the paths, and the number of machines in its three places. Then: kubectl apply -f deploy/train-job.yaml
apiVersion: v1
kind: Service
metadata:
  name: jagline-train
spec:
  # It gives the pods their names in DNS, by which they find the first.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    app.kubernetes.io/name: jagline-train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: jagline-train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # When one pod goes, the others fail too. Their replacements resume from the last checkpoint.
  backoffLimit: 20
  podReplacementPolicy: Failed
  podFailurePolicy:
    rules:
      - action: Ignore
        onPodConditions:
          - type: DisruptionTarget
            status: "True"
  template:
    metadata:
      labels:
        app.kubernetes.io/name: jagline-train
    spec:
      subdomain: jagline-train
      restartPolicy: Never
      # Give this account the right to the bucket, by your cloud's workload identity.
      serviceAccountName: jagline
      # On SIGTERM the ranks save a checkpoint. torchrun waits for that as long as its shutdown timeout.
      terminationGracePeriodSeconds: 300
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      containers:
        - name: train
          image: registry.example.com/jagline-train:0.1.0
          command:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=gpu
            - --node-rank=$(NODE_RANK)
            - --master-addr=jagline-train-0.jagline-train
            - --master-port=29500
            - --shutdown-timeout=280
            - --module
            - jagline.trainer
          args:
            - train
            - --data=s3://BUCKET/clicks/
            - --label=label
            - --out=s3://BUCKET/runs/a
            - publish.to=s3://BUCKET/served
          env:
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
            - name: GLOO_SOCKET_IFNAME
              value: eth0
          resources:
            requests:
              cpu: "64"
              memory: 256Gi
            limits:
              memory: 256Gi
              nvidia.com/gpu: 8
          securityContext:
            allowPrivilegeEscalation: false
            capabilities:
              drop: [ALL]
          volumeMounts:
            - name: shared-memory
              mountPath: /dev/shm
            - name: scratch
              mountPath: /tmp
      volumes:
        # NCCL needs more than a container's 64 MB.
        - name: shared-memory
          emptyDir:
            medium: Memory
        # For a log's sorted windows, and for each publication before it is uploaded.
        - name: scratch
          emptyDir: {}
