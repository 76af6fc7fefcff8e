//! Kubernetes' text formats: quantities, durations, image references and documents.
