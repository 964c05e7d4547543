apiVersion: v2
name: hayase
description: A Kafka-compatible broker
version: 0.1.0
appVersion: 0.1.0
# Node ids come from the label apps.kubernetes.io/pod-index.
kubeVersion: ">=1.28.0-0"
