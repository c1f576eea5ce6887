apiVersion: v2
name: sparsekv
description: A parameter server for embedding tables
type: application
version: 0.2.0
appVersion: "0.2.0"
# A server takes its index from the label apps.kubernetes.io/pod-index, which came with 1.28.
kubeVersion: ">=1.28.0-0"
