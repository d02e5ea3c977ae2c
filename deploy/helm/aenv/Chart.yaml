apiVersion: v2
name: aenv
description: A fleet of forkable microVM sandboxes, on your own Redis and S3
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
