"""vLLM's gRPC service, for gateways that speak it. It needs the package smg-grpc-proto."""
