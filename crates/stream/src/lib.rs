//! Kubernetes' exec, attach and port-forward protocols over SPDY and WebSocket.
