"""The ways in: gRPC and HTTP, and the one place where requests are checked."""
