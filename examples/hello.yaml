# sudo ferrolet run examples/hello.yaml
# Then open http://localhost:8080, and stop it with Ctrl-C.
apiVersion: v1
kind: ConfigMap
metadata:
  name: site
data:
  index.html: |
    Hello from a pod, with no cluster.
---
apiVersion: v1
kind: Pod
metadata:
  name: hello
spec:
  containers:
    - name: web
      image: busybox:1.37
      command:
        - sh
        - -c
        - |
          trap 'echo Goodbye.; exit 0' TERM
          echo Serving http://localhost:8080
          httpd -f -v -h /site &
          wait
      ports:
        - containerPort: 80
          hostPort: 8080
          hostIP: 127.0.0.1
      readinessProbe:
        tcpSocket:
          port: 80
      volumeMounts:
        - name: site
          mountPath: /site
  volumes:
    - name: site
      configMap:
        name: site
