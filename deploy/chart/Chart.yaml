apiVersion: v2
name: shardline
description: Routers and their groups of shards, behind one Service
version: 0.1.0
kubeVersion: ">=1.30.0-0"  # for the sleep before a stop, and native sidecars
