# A Ray cluster for the KubeRay operator, and the daemon. Push deploy/Dockerfile's image, and name it below.
# The secret `autotune` holds RAY_AUTH_TOKEN, and for the daemon MLFLOW_TRACKING_URI, its login and
# AUTOTUNE_DATABASE_URL. The volume `autotune` holds daemon.yaml, the watched configs and their data.
apiVersion: v1
kind: ConfigMap
metadata: {name: autotune-ray}
data:
  # Without this file in HOME, Ray's head asks cloud metadata addresses who it is.
  ray_bootstrap_config.yaml: "{}"
---
apiVersion: ray.io/v1
kind: RayCluster
metadata: {name: autotune}
spec:
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"}
    template:
      metadata: &part
        labels: {app.kubernetes.io/part-of: autotune}
      spec:
        securityContext: &user {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
        containers:
          - name: ray
            image: autotune
            securityContext: &confined {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
            env: &settings
              - {name: RAY_USAGE_STATS_ENABLED, value: "0"}
              - {name: RAY_USAGE_STATS_REPORT_URL, value: "http://127.0.0.1:9"}
              - {name: RAY_worker_niceness, value: "0"}
              - {name: RAY_memory_monitor_refresh_ms, value: "0"}
              - {name: RAY_AUTH_MODE, value: token}
              - {name: RAY_AUTH_TOKEN, valueFrom: {secretKeyRef: {name: autotune, key: RAY_AUTH_TOKEN}}}
            resources: {limits: {cpu: "1", memory: 4Gi}}
            volumeMounts:
              - {name: bootstrap, mountPath: /home/autotune/ray_bootstrap_config.yaml, subPath: ray_bootstrap_config.yaml}
        volumes:
          - {name: bootstrap, configMap: {name: autotune-ray}}
  workerGroupSpecs:
    # A group for each kind of machine that serves. Whole cores and one pod a host keep timings true.
    - groupName: cpu
      replicas: 2
      minReplicas: 1
      maxReplicas: 16
      rayStartParams: {}
      template:
        metadata: *part
        spec:
          securityContext: *user
          affinity:
            podAntiAffinity:
              requiredDuringSchedulingIgnoredDuringExecution:
                - topologyKey: kubernetes.io/hostname
                  labelSelector: {matchLabels: {ray.io/cluster: autotune, ray.io/node-type: worker}}
          containers:
            - name: ray
              image: autotune
              securityContext: *confined
              env: *settings
              resources: {limits: {cpu: "4", memory: 24Gi}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: autotune-daemon}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector: {matchLabels: {app.kubernetes.io/name: autotune-daemon}}
  template:
    metadata:
      labels: {app.kubernetes.io/name: autotune-daemon, app.kubernetes.io/part-of: autotune}
    spec:
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000}
      terminationGracePeriodSeconds: 40
      containers:
        - name: daemon
          image: autotune
          securityContext: {allowPrivilegeEscalation: false, capabilities: {drop: [ALL]}}
          # A Ray driver needs a node of its own; this one takes no trials.
          command: [sh, -c, 'ray-node.sh --address "$RAY_ADDRESS" --num-cpus 0 && exec autotune daemon --host 0.0.0.0']
          env:
            - {name: RAY_ADDRESS, value: "autotune-head-svc:6379"}
            - {name: RAY_AUTH_MODE, value: token}
          envFrom: [{secretRef: {name: autotune}}]
          ports: [{name: metrics, containerPort: 9464}]
          readinessProbe: {httpGet: {path: /healthz, port: metrics}}
          resources: {limits: {cpu: "2", memory: 16Gi}}
          volumeMounts: [{name: state, mountPath: /var/lib/autotune}]
      volumes:
        - {name: state, persistentVolumeClaim: {claimName: autotune}}
---
# Only these pods reach Ray's ports; anyone may read the daemon's metrics.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: autotune}
spec:
  podSelector: {matchLabels: {app.kubernetes.io/part-of: autotune}}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {matchLabels: {app.kubernetes.io/part-of: autotune}}}]
    - ports: [{port: 9464}]
