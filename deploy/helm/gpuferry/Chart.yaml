apiVersion: v2
name: gpuferry
description: A node daemon that moves bytes between other processes' GPU and host memory
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.27.0-0"
